"""The work of `doctor.py` and `monitor.py`. All but `probe` and `tiny` must work where no package is installed.

In reading order: `machine`, `probe`, `processes`, `short_runs`, `tiny`, `report`, `smi`.
"""
