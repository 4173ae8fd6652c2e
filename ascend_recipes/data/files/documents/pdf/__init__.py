"""PDF files. A page holds only letters, lines and their places, so its structure is inferred.

The package `tables` finds tables and writes them as Markdown.

In reading order:

    document       the steps from a file to its pages' Markdown, and the notice of what is not read
    drawing        the letters, lines and pictures that a page draws
    painting       whether a letter shows on the page
    visible        which of the letters a person reads
    fonts          which letters a font's codes stand for
    lines          from letters to lines of text
    text_columns   columns of text that are drawn row by row
    layout         a page's ruled tables and lines
    reading_order  the order in which those are read
    figures        diagrams and charts, whose labels are not read
    navigation     running headers, page numbers and the table of contents
    paragraphs     from lines to paragraphs and lists
    headings       which paragraphs are headings, and how deep
"""
