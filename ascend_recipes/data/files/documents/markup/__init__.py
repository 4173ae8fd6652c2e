"""Word files and web pages: what a person sees in them is read or counted, and nothing else is read.

Each reader goes through its file once. Neither opens anything that the file names.

In reading order:

    blocks        headings, paragraphs, items and tables, and their Markdown
    word          a Word file's blocks
    word_parts    its XML, and the settings that its styles give
    word_fields   what its fields show
    web_page      a web page's blocks
    web_styles    how its elements are shown, and which are hidden
    web_context   what they pass on to the text inside them
    web_counters  the numbers and words that its styles add
    numbering     spelling automatic numbers, and counting through Word's lists
    notation      superscripts, symbol fonts and formulas
"""
