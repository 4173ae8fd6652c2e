"""Answers that are drawn in order to be trained on. A rollout is one, and a group is those to one prompt.

In reading order:

    groups      rollouts with their rewards, and the metrics of a step's
    sampling    drawing them from the model in this process
    vllm        or from a vLLM server
    vllm_start  the command that starts that server
    log         `rollouts.jsonl`, and the warnings that a run has little to learn from
"""
