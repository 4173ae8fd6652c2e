"""The command line.

In reading order: `recipe_flags`, `flags`, `stock_flags`, `automatic`, `foreign_flags`, `plan_flags`, `tool_flags`.
"""
