"""Looking at the data before a run, and at the model after it.

`previewing` is the work of preview.py, and `conversation` that of chat.py, with its `attachments`.
"""
