"""The work of `export_gguf.py`. The weights come from `_exporting.tuned`, as those of a merge do.

In reading order: `exporting`, `architecture`, `vocabulary`, `tensors`, `modelfile`, `go_template`.
"""
