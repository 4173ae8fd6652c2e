"""Word, PDF and HTML files as Markdown. Their libraries are the extra `documents`.

In reading order:

    formats    which of them a file is, and its text page by page
    markup     HTML, and Word by way of HTML
    pdf        a PDF's pages, without what repeats in their margins
    pdf_lines  from the letters on a page to headings, paragraphs and lists
    text       joining lines, and writing tables
"""
