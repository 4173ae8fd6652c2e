"""Learning from a reward: the model answers each prompt several times, and is trained on its own answers.

In reading order:

    trainer  a step: sample, reward, and train
    options  the flags that say how rollouts are drawn
    server   connecting to the server of `--rollout_endpoint`
    memory   what the plan counts for the generating
"""
