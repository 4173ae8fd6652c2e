"""Holding a model's answers to a run's labels, or to its JSON schema.

In reading order: `held_model`, `label_search`, `next_tokens`, `json_mask`, `held_server`.
"""
