"""The tables of a PDF.

In reading order: `table`, `grids`, `unruled`, `continued`.
"""
