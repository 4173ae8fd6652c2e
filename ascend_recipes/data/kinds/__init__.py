"""The kinds of row.

In reading order:

    preferences  the answers of pairs and of rated rows
"""
