"""Getting a model from Hugging Face or ModelScope, or from their caches, and reading its settings.

In reading order:

    model_files     from `--model` to a folder with the model's files
    revisions       which copy of a model a run was trained on
    clients         the two hubs behind one interface, and which to ask
    model_checks    refusing a model that does not suit the run
    yarn            `--yarn_factor`, as a change to a model's config
    adapter_config  the settings that `--adapter` brings
"""
