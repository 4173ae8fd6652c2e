"""What a run's answers are held to: its labels, or the schema of its JSON.

In reading order: `answer_set`, `closed_sets`, `json_schema`, `examples`.
"""
