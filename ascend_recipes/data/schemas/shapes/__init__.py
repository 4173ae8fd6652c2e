"""The shapes in which trainers and platforms write a row. `records.py` puts these together.

Whatever could change what should be trained is either understood here, or stops the run with a question.
In reading order:

    dialects  the tables: each tool's names for roles, keys, parts and masks
    values  reading one cell as text, a list or JSON
    messages  from turns in any dialect to clean messages
    calls  tool calls and tool definitions
    exports  a row that keeps its questions and answers in a list, as plain rows
    paths  reaching into a cell that holds an object
    pictures  whether a row brings a picture, a sound or a film
    written  a conversation that is written as text
    candidates  the best and the worst of several answers to one question
    cells  the value of each part of a row
    exchanges  from a question and its answer to turns
    pairs  from a chosen and a rejected answer to two conversations
    ratings  whether a rated answer was preferred
    documents  whether a text column is a document, or half of a pair
    proposals  the `--columns` to propose for columns that are not known
"""
