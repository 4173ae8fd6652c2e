"""The command line.

In reading order:

    recipe_flags   a recipe's whole command line, parsed into frozen `Flags`
    flags          the flags that recipes and tools share
    stock_flags    those of `TrainingArguments`, each honoured or refused
    foreign_flags  other trainers' names for them
    plan_flags     those of the plan and the trial
    tool_flags     the flags that the tools share
"""
