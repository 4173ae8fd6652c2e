"""What surrounds a run, whatever it trains. It needs no torch, so MindSpore's recipe uses it too.

- `options`: the command line.
- `watching`: its progress, its losses, and whether it has stalled.
- `folder`: the output folder, with its checkpoints, logs and summary.
- `results`: a finished run as the tools read it, and how they write their own results.
- `serving`: `serve.sh`, and the template that a server gets.
"""
