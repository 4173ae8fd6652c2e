"""A run's output folder: its checkpoints, logs and summary. It needs no torch, so MindSpore's recipe uses it too.

In reading order: `opening`, `run_folder`, `identity`, `began_with`, `peers`, `agreement`, `checkpoint`, `machines`,
`resuming`, `staging`, `saving`, `best_model`, `disk`, `rewards`, `outputs`.
"""
