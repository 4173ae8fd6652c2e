"""From a user's files to rows, by their format. A row is what a file holds, in any shape.

The package `documents` reads Word, PDF and HTML, `workbooks` reads Excel, `tables` finds the header and the rows of
data in CSV and in a sheet, and `writing` writes tables.

In reading order: `sources`, `data_files`, `splits`, `file_rows`, `passages`, `opening`, `limits`, `json_rows`,
`arrow_rows`, `wanted`, `rows`.
"""
