"""From a clean record to token ids, by the model's own chat template, and which of those tokens are trained.

In reading order:

    encoder   from one record to the sequences that train it
    history   a conversation's prompts, each made from the one before it
    template  what the model's chat template makes of a prompt and an answer
    tokens    from text to ids, where a typed control token stays text
"""
