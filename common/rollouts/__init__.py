"""Learning from a reward: the model answers each prompt several times, and is trained on its own answers.

A rollout is one sampled answer, and a group is the rollouts of one prompt. In reading order:

    trainer    a step: sample, reward, and train
    options    the flags that say how rollouts are drawn
    groups     rollouts with their rewards, and the metrics of a step's
    sampling   drawing them from the model in this process
    server     or from a vLLM server
    log        `rollouts.jsonl`, and the warnings that a run has little to learn from
    memory     what the plan counts for all that
"""
