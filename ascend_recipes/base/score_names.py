"""The scores that evaluation and training know by name, and how each is shown."""

from __future__ import annotations

TITLES = {
    "loss": "Loss",
    "perplexity": "Perplexity",
    "exact_match": "Exact match",
    "chrf": "chrF",
    "final_number": "Final number",
    "tool_name": "Tool name",
    "tool_arguments": "Tool arguments",
    "stopped": "Stops by itself",
    "accuracy": "Accuracy",
    "macro_f1": "Macro-F1",
    "valid_json": "Valid JSON",
    "field_accuracy": "Fields right",
    "all_fields": "All fields right",
    "preference_accuracy": "Preference accuracy",
    "reward": "Reward",
}
OF_THE_LOSS = ("loss", "perplexity")  # they need no generating, and lower is better
OF_PREFERENCES = "preference_accuracy"  # it needs no generating either
REWARD = "reward"  # a run that learns from it has no held-out loss
# A score's version rises whenever an answer may get another value than before. All others are at 1.
_VERSIONS = {"final_number": 2, "tool_name": 2, "tool_arguments": 2}


def version_of(name: str) -> int:
    """Return the version of a score. Values of two versions can't be compared, and one that was not recorded is 1."""
    return _VERSIONS.get(name, 1)


def is_an_evaluation(logged: dict[str, float]) -> bool:
    """Whether an entry of Trainer's log is of the held-out rows."""
    return "eval_loss" in logged or f"eval_{REWARD}" in logged


def chosen(metric_for_best_model: str | None) -> str:
    """Return the score that ranks a run's checkpoints. Perplexity ranks them as the loss does."""
    name = (metric_for_best_model or "loss").removeprefix("eval_")
    return "loss" if name in OF_THE_LOSS else name


def generated_in(logged: dict[str, float]) -> dict[str, float]:
    """Return the scores, other than the loss, that an entry of Trainer's log holds."""
    return {name: logged[f"eval_{name}"] for name in TITLES if f"eval_{name}" in logged and name not in OF_THE_LOSS}


def in_a_sentence(name: str) -> str:
    return TITLES[name][0].lower() + TITLES[name][1:]


def shown(name: str, value: float | None, sign: str = "") -> str:
    """Return a value of the score `name` as text. A `sign` of "+" marks positive values too."""
    if value is None:
        return ""
    precision = {"loss": ".3f", "perplexity": ".4g", "chrf": ".1f", REWARD: ".3f"}.get(name, ".1%")
    return format(value, sign + precision)
