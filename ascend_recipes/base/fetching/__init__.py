"""Getting a model from Hugging Face or ModelScope, or from their caches, and reading its settings.

In reading order: `model_files`, `revisions`, `clients`, `model_checks`, `yarn`, `adapter_config`.
"""
