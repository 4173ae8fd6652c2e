"""From rows to clean records. A record is a row made clean, such as a conversation or a text.

The package `shapes` knows the dialects of other trainers and platforms.

In reading order: `column_names`, `columns`, `layouts`, `records`, `left_out`, `blanks`, `preference_rows`,
`prompt_rows`, `question_rows`, `picture_rows`, `picture_marks`, `answer_text`.
"""
