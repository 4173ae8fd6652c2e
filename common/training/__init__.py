"""transformers' Trainer, as recipes use it.

In reading order:

    trainer             each optimizer step, run in pieces
    steps               from a step's samples to the tensors of its forward passes
    scoring             from those passes to the objective's loss
    preference_trainer  the trainer for pairs and rated answers
    safe_trainer        skipping bad steps, saving on a signal, and resuming exactly
    arguments           `TrainingArguments`, from the flags
    edits               what an edited script really trains with
    trial               `--trial`
    report              what the summary needs from torch
"""
