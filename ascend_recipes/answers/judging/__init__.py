"""Scoring a model's answers against the expected ones, for evaluation and during training.

In reading order: `eval_set`, `task`, `metrics`, `scores`, `classes`, `ranking`.

While a run trains: `generated_scores`.

Numbers, with the standard library alone: `notation`, `numerals`, `numbers`, `final_number`.

And by a reward: `reward_prompts`, `reward_functions`, `reward_code`, `rewards`.

The package `other_trainers` adapts the rewards that were written for verl or ms-swift.
"""
