"""The work of `evaluate.py`. The scores themselves are in `ascend_recipes/answers/judging`.

In reading order:

    evaluation   the whole of it, in order
    before       what the tuned model is compared with
    run_rewards  which reward functions may be run
    rows         the rows to evaluate on, and where each came from
    answering    each model's losses and answers, and keeping them
    comparing    telling a real difference from chance
    preferences  what pairs and rated answers add
    cautions     what a reader of the verdict should know
    summary      `scores.json`, and the table that is printed
    entries      the answers side by side, and `rows.csv`
    report_page  `report.html`
    wording      the sentences of the page, in English and Chinese
"""
