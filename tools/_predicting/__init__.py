"""The work of `predict.py`.

In reading order: `prediction`, `input_copy`, `questions`, `table`, `output`, `values`, `workbook_copy`,
`sheet_extension`, `workbook_parts`.
"""
