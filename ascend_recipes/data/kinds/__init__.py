"""What rows are read as. All that differs between two kinds of row is in their `RowKind`.

`row_kind` says what a kind is, `encoded` what it makes of a record, and `known` lists the kinds.
Each other module holds one kind.
"""
