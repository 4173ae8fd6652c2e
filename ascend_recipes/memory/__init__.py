"""Whether a run fits its cards, and the settings that make it fit.

In reading order:

    planning  from the flags to a plan, and holding the run to it
    workload  how large the forward passes get on this data
    formulas  the bytes that a run holds, by formula
    sharding  what a DeepSpeed config means for memory
    fitting   choosing what the flags leave open, and remedies if that is not enough
    plan      the result, as `plan.json` and as text
    flops     how much of the card's peak a run used
"""
