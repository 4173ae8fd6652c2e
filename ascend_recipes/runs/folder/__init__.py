"""A run's output folder: its checkpoints, logs and summary. It needs no torch, so MindSpore's recipe uses it too.

In reading order:

    opening     locking the folder, and finding where to resume
    run_folder  the lock, and writing a file that appears whole or not at all
    identity    what a command must have in common with a checkpoint's run
    began_with  the settings that a stopped run worked out for itself
    agreement   checking that all ranks run the same job
    resuming    choosing a checkpoint, and marking and rotating new ones
    checkpoint  one checkpoint's files
    best_model  the best checkpoint, and stopping early
    disk        how much room a run needs
    bad_steps   steps whose loss or gradient is not a number
    progress    counting tokens and seconds, and the progress bar
    curves      whether the losses show that a run has diverged, overfitted or made the model worse
    rewards     the metrics of preference tuning: a warning while it runs, and their plot
    outputs     `metrics.jsonl`, `summary.json` and the plot
"""
