"""Word, PDF and HTML files as Markdown. Their libraries are the extra "documents".

The package `markup` reads Word and HTML, and the package `pdf` reads PDF.

In reading order: `formats`, `text`.
"""
