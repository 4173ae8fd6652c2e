"""Whether a run fits its cards, and the settings that make it fit.

In reading order: `planning`, `workload`, `pictures`, `formulas`, `sharding`, `fitting`, `plan`, `flops`, `duration`.
"""
