"""Scoring a model's answers against the expected ones, for evaluation and during training.

In reading order:

    eval_set  the rows, as questions with their expected answers
    task      whether those answers are labels, JSON or free text
    metrics   one answer's value on each score
    scores    one model's scores over all rows
    classes   those of labels: by class, and macro-F1
    ranking   that of preferences: whether the better answer is the likelier one

While a run trains:

    generated_scores  `--metric_for_best_model`

Numbers, with the standard library alone:

    notation      Unicode, LaTeX and Markdown as plain text
    numerals      the value of digits, and of English and Chinese words
    numbers       each number in a text, with its sign, fraction or exponent
    final_number  which of them is an answer's result

And by a reward:

    reward_prompts    a row as a reward sees it
    reward_functions  what `--reward` names: a score above, or the user's function
    reward_code       whether that function has changed, and whether this user has trained with it
    rewards           calling those, and checking what they return

The package `other_trainers` adapts the rewards that were written for verl or ms-swift.
"""
