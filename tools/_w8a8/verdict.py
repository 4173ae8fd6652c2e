"""What the 8 bits cost beside the merge, and whether that is too much."""

from typing import Any

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.judging.eval_set import EvalSet
from ascend_recipes.answers.judging.scores import Scores
from ascend_recipes.base.console import count
from ascend_recipes.base.score_names import OF_PREFERENCES, TITLES, shown

from _evaluating import comparing

FORMAT_VERSION = 1  # of the figures' file
# A score is clearly worse if its whole interval lies beyond this. With enough rows, any rounding would show.
_TOLERATED = {"loss": 0.05, "chrf": 1.0}
_TOLERATED_OF_A_SHARE = 0.01
_ENOUGH_ROWS = 50


def figures(eval_set: EvalSet, merged: Scores, eight_bit: Scores) -> dict[str, Any]:
    """Return both models' scores, the share of the answers that changed, and the scores that are clearly worse."""
    names = [name for name in (OF_PREFERENCES, *eval_set.task.telling_scores) if name != "perplexity"]
    changes = {name: change for name, change in comparing.compare(merged, eight_bit).items() if name in names}
    pairs = list(zip(merged.results.answers, eight_bit.results.answers, strict=True))
    changed = sum(not Answer.says_the_same(*pair) for pair in pairs)
    return {
        "format_version": FORMAT_VERSION,
        "rows": len(eval_set.keys),
        "answers": len(pairs),
        "changed_answers": changed,
        "merged": {name: merged.means[name] for name in changes},
        "simulated": {name: eight_bit.means[name] for name in changes},
        "differences": changes,
        "clearly_worse": [name for name, change in changes.items() if _is_clearly_worse(name, change)],
    }


def _is_clearly_worse(name: str, change: dict[str, Any]) -> bool:
    if name == "loss":  # which is exact on even a few rows
        return min(change["interval"] or [change["difference"]]) > _TOLERATED[name]
    return change["verdict"] == "worse" and -max(change["interval"]) > _TOLERATED.get(name, _TOLERATED_OF_A_SHARE)


def table(found: dict[str, Any]) -> str:
    lines = [f"{'On ' + count(found['rows'], 'row'):21}{'Merged':>10}{'8 bits':>10}  (simulated)"]
    for name in found["differences"]:
        cells = (f"{shown(name, found[model][name]):>10}" for model in ("merged", "simulated"))
        lines.append(f"{TITLES[name]:21}{''.join(cells)}")
    if answers := found["answers"]:
        changed = found["changed_answers"]
        lines.append(f"Answers that changed: {changed:,} of {answers:,} ({changed / answers:.1%}).")
    if found["rows"] < _ENOUGH_ROWS:
        lines.append("These are too few rows to tell a small loss from none. Give more with --data FILE.")
    return "\n".join(lines)
