"""From a user's files to rows, by their format. A row is what a file holds, in any shape.

The package `documents` reads Word, PDF and HTML, `workbooks` reads Excel, `tables` finds the header and the rows of
data in CSV and in a sheet, and `writing` writes tables.

In reading order:

    sources     from what `--data` names to files on this machine
    data_files  a data set's files
    splits      which of those files a config and a split mean
    file_rows   from bytes to rows, by what kind of file it is
    opening     a file as a stream of its bytes, or of its text
    limits      how large a file may be, and how far it may expand
    json_rows   rows from JSON and JSONL
    arrow_rows  rows from Parquet and Arrow
    wanted      what a reader is told about the columns to look for
    rows        what a reader yields, and the limits on one row
"""
