"""The model that a run trains or a tool runs.

In reading order:

    loading        making a model from a config or a folder
    preparing      checking a model before it is loaded, and making it ready for the device
    adapters       reading a saved adapter
    lora_settings  the settings of the adapter that a script really makes
    weight_names   a weight's name with and without a vision tower
    new_tokens     `--add_tokens`
    reference      the log-probabilities of answers as a run started
    sample_answer  one held-out prompt, answered before and after training
    run_models     a finished run's model before and after training
    cards          that model on each of several cards
"""
