"""The tables of a PDF.

In reading order:

    table      a table's header, the text of its cells, and its Markdown
    grids      the grids that ruled lines form
    unruled    tables without lines
    continued  tables that go on over pages
"""
