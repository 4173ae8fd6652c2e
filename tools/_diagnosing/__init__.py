"""The work of `doctor.py` and `monitor.py`. All but `probe` and `tiny` must work where no package is installed.

In reading order:

    machine     the checks that need no torch
    probe       those that do, each in a process of its own
    processes   running such a process, and telling why it failed
    short_runs  a few steps of each recipe's objective
    tiny        the model and the rows that those train on
    report      the file to send us, with nothing private in it
    smi         reading `npu-smi` and `nvidia-smi`
"""
