"""A model's answers.

- `generation`: from prompts to answers, by a model in this process or by a server.
- `holding`: keeping those answers to a run's labels, or to its JSON schema.
- `judging`: from answers to scores and rewards.
- `rollouts`: several answers to each prompt, drawn in order to be trained on.
"""
