"""The model that a run trains or a tool runs.

In reading order:

    preparing   checking, loading and preparing a model
    adapters    reading a saved adapter
    new_tokens  `--add_tokens`
    reference   the log-probabilities of answers as a run started
    run_models  a finished run's model before and after training
    cards       that model on each of several cards
"""
