"""The rows of a table, whether it is a CSV file or a workbook's sheet.

In reading order: `splitting`, `csv_guards`, `marks`, `header_rows`, `picture_columns`, `headers`, `unknown_headers`,
`table_rows`, `totals`, `cell_values`, `omissions`.
"""

from ascend_recipes.data.files.tables.headers import HEADER_WITHIN, find_delimiter, find_header
from ascend_recipes.data.files.tables.splitting import Line, split
from ascend_recipes.data.files.tables.unknown_headers import unknown_header, widest_split

__all__ = ["HEADER_WITHIN", "Line", "find_delimiter", "find_header", "split", "unknown_header", "widest_split"]
