"""Answers that are drawn in order to be trained on. A rollout is one, and a group is those to one prompt.

In reading order: `groups`, `sampling`, `vllm`, `vllm_start`, `log`.
"""
