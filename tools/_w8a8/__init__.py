"""The work of `export_w8a8.py`. The weights come from `_exporting.tuned`, as those of a merge do.

In reading order: `exporting`, `rounding`, `simulation`, `verdict`.
"""
