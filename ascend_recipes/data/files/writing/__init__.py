"""Writing the tables that tools hand back.

In reading order: `cells`, `text_files`, `workbooks`.
"""
