"""Choosing among runs: the work of sweep.py and of compare.py.

In reading order: `sweeping`, `trial_run`, `run_table`.
"""
