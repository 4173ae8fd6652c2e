"""A run's output folder: its checkpoints, logs and summary. It needs no torch, so MindSpore's recipe uses it too.

In reading order: `opening`, `run_folder`, `identity`, `began_with`, `agreement`, `resuming`, `checkpoint`,
`best_model`, `disk`, `bad_steps`, `progress`, `curves`, `rewards`, `outputs`.
"""
