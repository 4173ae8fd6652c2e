"""The work of `evaluate.py`. The scores themselves are in `ascend_recipes/answers/judging`.

In reading order: `evaluation`, `before`, `run_rewards`, `rows`, `answering`, `prompting`,
`comparing`, `judge`, `preferences`, `reasoning`, `cautions`, `summary`, `entries`, `report_page`, `wording`.
"""
