"""What rows are read as. All that differs between two kinds of row is in their `RowKind`.

In reading order:

    row_kind     what a kind says, with the defaults of a supervised recipe's rows
    answers      conversations and plain texts, which are trained as they are
    preferences  pairs and rated answers
    prompts      prompts that the model answers and a reward scores
    known        the list of all kinds
    encoded      what a kind gets from the chat template, and what it makes of a record
"""
