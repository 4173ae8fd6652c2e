"""The command line.

In reading order: `recipe_flags`, `flags`, `stock_flags`, `foreign_flags`, `plan_flags`, `tool_flags`.
"""
