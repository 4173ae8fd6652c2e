"""A finished run as the tools read it, and how they write their own results.

In reading order:

    finished_run   a run's output folder, read for what the tools must know
    output_file    putting a finished file in its place
    result_folder  writing results that appear whole or not at all
"""
