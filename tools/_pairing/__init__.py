"""The work of `make_pairs.py`.

In reading order: `making`, `from_documents`, `passages`, `outline`, `checks`, `numbers`, `from_questions`, `teacher`,
`writing`.
"""
