"""Writing the tables that tools hand back.

In reading order:

    cells       writing text into a table, where it must stay text
    text_files  writing CSV and JSONL
    workbooks   writing a new workbook row by row
"""
