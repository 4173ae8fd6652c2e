"""The shapes in which trainers and platforms write a row. `readers.records` puts these together.

Whatever could change what should be trained is either understood here, or stops the run with a question.
In reading order:

    dialects  the tables: each tool's names for roles, keys, parts and masks
    values  reading one cell as text, a list or JSON
    messages  from turns in any dialect to clean messages
    calls  tool calls and tool definitions
    candidates  the best of several answers to one question
    exchanges  from a question and its answer, or from a transcript, to turns
    pairs  from a chosen and a rejected answer to two conversations
    ratings  whether a rated answer was preferred
    documents  whether a text column is a document, or half of a pair
"""
