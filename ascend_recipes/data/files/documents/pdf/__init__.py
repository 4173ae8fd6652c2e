"""PDF files. A page holds only letters, lines and their places, so its structure is inferred.

In reading order:

    document    the steps from a file to its pages' Markdown, and the notice of what is not read
    drawing     the letters, lines and pictures that a page draws
    painting    whether a letter shows on the page
    visible     which of the letters a person reads
    fonts       which letters a font's codes stand for
    lines       from letters to lines of text
    grids       the grids that ruled lines form
    tables      a table's header, the text of its cells, and its Markdown
    layout      a page's ruled tables and lines, in the order of reading
    figures     diagrams and charts, whose labels are not read
    navigation  running headers, page numbers and the table of contents
    unruled     columns of text that are drawn row by row, and tables without lines
    continued   tables that go on over pages
    paragraphs  from lines to paragraphs and lists
    headings    which paragraphs are headings, and how deep
"""
