"""The work of `evaluate.py`. The scores themselves are in `ascend_recipes/answers/judging`.

In reading order: `evaluation`, `before`, `run_rewards`, `rows`, `answering`, `prompting`, `answer_cache`,
`comparing`, `judge`, `preferences`, `cautions`, `summary`, `entries`, `report_page`, `wording`.
"""
