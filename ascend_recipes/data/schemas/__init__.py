"""From rows to clean records. A record is a row made clean, such as a conversation or a text.

The package `shapes` knows the dialects of other trainers and platforms.

In reading order:

    column_names     the usual names of each part, and how names are compared
    columns          which column plays which part
    layouts          how rows with each set of columns are read, and which columns were met
    records          from a row to a record
    left_out         a column that plays no part, and yet bears on what should be learnt
    blanks           the ways in which an answer's fields say "nothing"
    preference_rows  from a row to a pair or a rated answer
    prompt_rows      from a row to a prompt, with the columns that a reward reads
    question_rows    from a row to a question that is yet to be answered
    answer_text      an answer's reasoning and tool calls
"""
