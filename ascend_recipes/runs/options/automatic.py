"""The settings that choose themselves: the learning rate, the length of the run, and those for plain text.

docs/settings.md gives the rule, and the published results that its constants come from.
"""

import json
import math
import shlex
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ascend_recipes.base.console import count, say
from ascend_recipes.data.batches.sampler import steps_in_an_epoch, total_steps
from ascend_recipes.data.samples.run_data import Data

AUTO = "auto"
FLAGS = ("learning_rate", "num_train_epochs", "warmup_steps", "weight_decay", "adam_beta2")

_RATE, _WIDTH, _ALPHA = 4e-4, 4096, 32  # LoRA's rate in a short run, for a model of that width and with that alpha
_HIGHEST_RATE, _HIGHEST_RATE_OF_A_LLAMA = 1e-3, 2e-3
_CAUTIOUS_RATE = 3e-4  # the highest that published sweeps confirm for a large model
_LARGE_MODEL = 25e9  # weights
_SHORT_RUN = 300  # steps
_RATE_FOR_ALL_WEIGHTS_ON_TEXT = 2e-5
_USUAL_EPOCHS, _MOST_EPOCHS = 3, 10
_MOST_SAMPLES_SEEN = 25_000  # in all epochs together, unless one epoch alone has more
_STEPS_FOR_EXACT_ANSWERS, _STEPS_FOR_FREE_TEXT = 200, 64  # that a run on little data should reach
_WARM_UP = 0.05  # of the steps
_WITHOUT_A_WARM_UP = ("constant", "reduce_lr_on_plateau", "greedy")
_FEWEST_TOKENS_IN_A_STEP, _MOST_TOKENS_IN_A_STEP = 2**12, 2**19
_STEPS_FOR_A_CORPUS = 200  # that an epoch should have, before its steps grow
_ON_TEXT = {"weight_decay": 0.1, "adam_beta2": 0.95, "lr_scheduler_type": "cosine_with_min_lr"}
_ON_CHATS = {"weight_decay": 0.0, "adam_beta2": 0.999, "lr_scheduler_type": "cosine"}
_FLOOR = {"min_lr_rate": 0.1}
KEPT = "the run keeps what it had"


@dataclass(frozen=True)
class Chosen:
    value: Any
    why: str


@dataclass(frozen=True)
class ModelFacts:
    """What the rule needs to know of the model."""

    width: int
    weights: int
    model_type: str
    precision: str


def choose(
    flags: Namespace, model: ModelFacts, data: Data, cards: int, began_with: Mapping[str, Any]
) -> dict[str, Chosen]:
    """Return a value for each of the flags that is `auto`. `began_with` is a resumed run's, which keeps its own."""
    in_an_epoch = max(1, steps_in_an_epoch(data.train, flags, cards))
    chosen = _length(flags, data, in_an_epoch, began_with) if flags.num_train_epochs == AUTO else {}
    length = vars(flags) | {name: one.value for name, one in chosen.items()}
    steps = total_steps(length["max_steps"], length["num_train_epochs"], in_an_epoch)
    by_the_rule = {"learning_rate": _rate(flags, model, data, steps), "warmup_steps": _warm_up(flags, steps)}
    usual, why = (
        (_ON_CHATS, "the usual one for chats") if data.has_chats else (_ON_TEXT, "the usual one for plain text")
    )
    by_the_rule |= {name: Chosen(value, why) for name, value in usual.items()}
    for name, one in by_the_rule.items():
        if getattr(flags, name) == AUTO:
            chosen[name] = Chosen(began_with[name], KEPT) if name in began_with else one
    schedule = chosen.get("lr_scheduler_type")
    if schedule and schedule.value == _ON_TEXT["lr_scheduler_type"] and not flags.lr_scheduler_kwargs:
        floor = began_with.get("lr_scheduler_kwargs")
        chosen["lr_scheduler_kwargs"] = Chosen(floor, KEPT) if floor else Chosen(_FLOOR, "the rate ends at a tenth")
    return chosen


def tokens_per_step(data: Data, began_with: Mapping[str, Any]) -> Chosen | None:
    """Return the size of a step for plain text, whose rows may have any length. Other steps are counted in samples."""
    if began_with:
        return Chosen(began_with["tokens_per_step"], KEPT) if began_with.get("tokens_per_step") else None
    if data.has_chats:
        return None
    total = int(data.train.tokens().sum())
    wanted = 2 ** int(math.log2(max(1, total / _STEPS_FOR_A_CORPUS)))
    tokens = min(max(wanted, _FEWEST_TOKENS_IN_A_STEP), _MOST_TOKENS_IN_A_STEP)
    return Chosen(tokens, f"for plain text of {total:,} tokens, on any number of cards")


def announce(chosen: Mapping[str, Chosen]) -> None:
    if chosen:
        lines = [f"  --{name} {_as_typed(one.value)}: {one.why}." for name, one in chosen.items()]
        say("\n".join(["Chosen for this run, unless you give the flag:", *lines]))


def _as_typed(value: Any) -> str:
    if isinstance(value, dict):
        return shlex.quote(json.dumps(value))
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _length(flags: Namespace, data: Data, in_an_epoch: int, began_with: Mapping[str, Any]) -> dict[str, Chosen]:
    if flags.max_steps > 0:
        return {"num_train_epochs": Chosen(flags.max_steps / in_an_epoch, "it follows from --max_steps")}
    if not (steps := began_with.get("steps")):
        if flags.lora_rank is None and not data.has_chats:
            return {"num_train_epochs": Chosen(1, "the usual one for training all weights on plain text")}
        return {"num_train_epochs": _epochs(data, in_an_epoch)}
    chosen = {"num_train_epochs": Chosen(steps / in_an_epoch, KEPT)}
    return chosen | {"max_steps": Chosen(steps, KEPT)} if steps % in_an_epoch else chosen


def _epochs(data: Data, in_an_epoch: int) -> Chosen:
    usual = max(1, min(_USUAL_EPOCHS, _MOST_SAMPLES_SEEN // len(data.train)))
    # Further epochs make labels and fields more often right. Of free text, they mostly teach the wording by heart.
    is_exact = data.has_exact_answers
    wanted = _STEPS_FOR_EXACT_ANSWERS if is_exact else _STEPS_FOR_FREE_TEXT
    epochs = max(usual, min(_MOST_EPOCHS, math.ceil(wanted / in_an_epoch)))
    why = f"{count(len(data.train), 'sample')} make {count(in_an_epoch, 'step')} an epoch"
    if epochs > usual:
        why += f", and {'labels and JSON need' if is_exact else 'free text needs'} about {wanted}"
    return Chosen(epochs, why)


def _rate(flags: Namespace, model: ModelFacts, data: Data, steps: int) -> Chosen:
    is_lora, kind = flags.lora_rank is not None, data.train.kind
    if not is_lora and not data.has_chats:
        return Chosen(_RATE_FOR_ALL_WEIGHTS_ON_TEXT, "the usual one for training all weights on plain text")
    is_supervised = not (kind.model_answers or kind.ranking_field)
    if model.model_type == "llama" and is_supervised:  # whose best rate follows the width more steeply than Qwen's
        rate = min(_HIGHEST_RATE_OF_A_LLAMA, _RATE * _WIDTH / model.width)
    else:
        rate = min(_HIGHEST_RATE, _RATE * math.sqrt(_WIDTH / model.width))
    reasons = [f"for a model that is {model.width:,} wide"]
    if model.model_type.startswith("qwen3_5"):
        rate /= 2
        reasons.append("halved for Qwen3.5")
    if steps > _SHORT_RUN:
        rate *= max(1 / 3, math.sqrt(_SHORT_RUN / steps))
        reasons.append(f"lowered for a run of {steps:,} steps")
    if rate > _CAUTIOUS_RATE and (model.weights > _LARGE_MODEL or model.precision == "fp16"):
        rate = _CAUTIOUS_RATE
        reasons.append("capped for fp16" if model.precision == "fp16" else "capped for a large model")
    if not is_supervised:
        rate /= 10
        reasons.append("a tenth, since it learns from preferences or rewards")
    if not is_lora:
        rate /= 20
        reasons.append("a twentieth of LoRA's, since all weights are trained")
    elif (alpha := _effective_alpha(flags)) != _ALPHA:
        rate *= min(2, _ALPHA / alpha)
        reasons.append("scaled to LoRA's alpha")
    return Chosen(float(f"{rate:.2g}"), ", ".join(reasons))


def _effective_alpha(flags: Namespace) -> float:
    """Return the alpha of plain LoRA that makes early updates as large. They grow with it, whatever the rank."""
    return flags.lora_alpha * (math.sqrt(flags.lora_rank) if flags.lora_variant == "rslora" else 1)


def _warm_up(flags: Namespace, steps: int) -> Chosen:
    """Return a number of steps, and no share, so that it stays the same when the run is made longer."""
    if flags.lr_scheduler_type in _WITHOUT_A_WARM_UP:
        return Chosen(0, f"the schedule {flags.lr_scheduler_type} has none")
    return Chosen(int(_WARM_UP * steps), f"{_WARM_UP:.0%} of {count(steps, 'step')}")
