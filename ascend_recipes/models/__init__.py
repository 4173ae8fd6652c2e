"""The model that a run trains or a tool runs.

In reading order: `loading`, `preparing`, `adapters`, `saved_weights`, `lora_settings`, `weight_names`, `new_tokens`,
`reference`, `sample_answer`, `run_models`, `cards`.
"""
