"""What every layer needs: messages, errors, signals and facts about the machine.

Importing any of these needs only the standard library, so the doctor can use them on a broken machine.
The package `fetching` gets models from a hub, and needs its clients.
In reading order:

    console       `say`, `UserError`, and ending a script without a traceback
    progress_bar  a progress bar that also suits a log file; it alone needs tqdm
    known_errors  errors of CANN, torch and the disk, each with its remedy
    commands      how a message names a tool or an install command
    parser        a command-line parser with short errors, and `pick`, which takes a layer's options from the flags
    private       folders and files that only their owner can read
    ranks         this process's place among a run's processes
    signals       turning SIGTERM and Ctrl-C into a request to save
    host          the machine's memory, ports and NVIDIA cards
    chips         each Ascend chip's memory and speed
    score_names   the scores of evaluation and training, and how each is shown
    trackers      starting SwanLab and Weights & Biases
    tolerance     how closely a fast operator must agree with a plain one
    patches       replacing the forward of one module of a model
    upstream      using a library's private names so that a rename raises
"""
