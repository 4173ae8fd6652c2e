"""The rows of a table, whether it is a CSV file or a workbook's sheet.

In reading order:

    splitting        the cells of CSV and TSV
    csv_guards       the apostrophe that keeps a CSV cell from being run, and how it comes off again
    marks            what a sheet shows or hides beside its texts
    header_rows      joining the rows of a header that has several
    headers          which of the first rows is the header
    unknown_headers  the error if none has known columns
    table_rows       which of the rows below it are data
    totals           telling a total from data
    cell_values      what a row of data holds in each column
    omissions        the notices about what was left out
"""

from ascend_recipes.data.files.tables.headers import HEADER_WITHIN, find_delimiter, find_header
from ascend_recipes.data.files.tables.splitting import Line, split
from ascend_recipes.data.files.tables.unknown_headers import unknown_header, widest_split

__all__ = ["HEADER_WITHIN", "Line", "find_delimiter", "find_header", "split", "unknown_header", "widest_split"]
