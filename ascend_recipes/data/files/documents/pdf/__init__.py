"""PDF files. A page holds only letters, lines and their places, so its structure is inferred.

The package `tables` finds tables and writes them as Markdown.

In reading order: `document`, `drawing`, `painting`, `visible`, `fonts`, `lines`, `text_columns`, `layout`,
`reading_order`, `figures`, `navigation`, `paragraphs`, `headings`.
"""
