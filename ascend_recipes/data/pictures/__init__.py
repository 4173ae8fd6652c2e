"""From the pictures that rows bring to the tokens and pixels that a model gets.

In reading order: `store`, `decoding`, `formats`, `tokens`, `in_messages`, `copies`, `listing`.
"""
