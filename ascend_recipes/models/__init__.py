"""The model that a run trains or a tool runs.

The package `families` has what differs between kinds of model, and `towers` runs a vision tower.
In reading order: `loading`, `preparing`, `adapters`, `saved_weights`, `lora_settings`, `weight_names`, `new_tokens`,
`reference`, `sample_answer`, `run_models`, `spreading`, `cards`.
"""
