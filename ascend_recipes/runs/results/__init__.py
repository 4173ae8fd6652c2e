"""A finished run as the tools read it, and how they write their own results.

In reading order: `finished_run`, `opening`, `output_file`, `result_folder`.
"""
