"""The work of `predict.py`.

In reading order:

    prediction  the whole of it, in order
    questions   the input's rows, each with its request or the reason why it has none
    output      the rows with their answers, as a workbook, CSV or JSONL
"""
