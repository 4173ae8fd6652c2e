"""Blocks that only some families have, each with its faster forward pass.

In reading order: `experts`, `delta_rule`, `pictures`.
"""
