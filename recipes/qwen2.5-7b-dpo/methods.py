"""The flags that choose a loss, and holding that choice against the data."""

from decimal import ROUND_DOWN, ROUND_UP, Context

from common import recipe
from common.recipe import Counts, Flags, Inputs, Parser, UserError, number, say

import losses

METHODS = {method.name: method for method in (losses.DPO, losses.SimPO, losses.ORPO, losses.KTO)}
_WEIGHTS = ("desirable_weight", "undesirable_weight")
_SETTINGS = ("beta", "sft_weight", "simpo_gamma", *_WEIGHTS)
# The balance is the total weight of the good answers over that of the bad ones.
_BEST_BALANCE = (1, 4 / 3)  # the range that TRL takes from KTO's paper
_WORST_BALANCE = 2  # either way


def add_flags(parser: Parser) -> None:
    add, positive, weight = parser.add_argument_group("preferences").add_argument, number(float, 1e-6), number(float, 0)
    methods = f"{', '.join(METHODS)} (auto: dpo for pairs, kto for rated answers)"
    add("--method", type=str.lower, choices=["auto", *METHODS], metavar="NAME", help=methods)
    add("--beta", type=positive, metavar="X", help="how strongly a margin counts (0.1; simpo 2)")
    add("--sft_weight", type=weight, metavar="X", help="of an added supervised loss (1 for dpo and simpo, otherwise 0)")
    add("--simpo_gamma", type=weight, metavar="X", help="simpo's margin (1)")
    add("--desirable_weight", type=positive, metavar="X", help="of kto's good answers (auto)")
    add("--undesirable_weight", type=positive, metavar="X", help="of kto's bad answers (auto)")


def choose(flags: Flags, rows: Counts) -> losses.Method:
    """Return the loss that the flags ask for. Refuse one that does not fit the rows."""
    name = flags.method if flags.method != "auto" else "dpo" if rows.pairs else "kto"
    _require_fit(name, rows)
    given = {setting: getattr(flags, setting) for setting in _SETTINGS if getattr(flags, setting) is not None}
    if foreign := given.keys() - METHODS[name]().settings().keys():
        raise UserError(f"--{min(foreign)} has no effect on {name}. Leave it out, or choose another --method.")
    if name == "kto" and not given.keys() & _WEIGHTS:
        recorded = recipe.recorded_settings(flags)
        given |= {weight: recorded.get(weight, 1.0) for weight in _WEIGHTS} if recorded else _even_weights(rows)
    return METHODS[name](**given)


def _even_weights(rows: Counts) -> dict[str, float]:
    """Return the weight that makes the commoner rating count no more than the other, rounded into the best range.

    Raising the rarer one's weight would not do: the steps that hold it would be clipped, which takes the weight back.
    """
    lowest, highest = _BEST_BALANCE
    if rows.good > highest * rows.bad:
        return {"desirable_weight": float(Context(prec=3, rounding=ROUND_UP).divide(rows.bad, rows.good))}
    if rows.good < lowest * rows.bad:
        return {"undesirable_weight": float(Context(prec=3, rounding=ROUND_DOWN).divide(rows.good, rows.bad))}
    return {}


def _require_fit(name: str, rows: Counts) -> None:
    if rows.pairs and (rows.good or rows.bad):
        raise UserError("The data mixes pairs with rated answers. Train on each kind in a run of its own.")
    if name == "kto" and rows.pairs:
        raise UserError("--method kto learns from rated answers, and the data holds pairs. Use dpo, simpo or orpo.")
    if name != "kto" and not rows.pairs:
        raise UserError(f"--method {name} learns from pairs, and the data holds rated answers. Use --method kto.")
    if name == "kto" and not (rows.good and rows.bad):
        remedy = "train on them with a supervised recipe, such as qwen2.5-7b-lora" if rows.good else "check the column"
        raise UserError(
            f"Every answer to train on is rated as {'good' if rows.good else 'bad'}, and KTO needs both kinds. Add "
            f"some of the other, or {remedy}. To draw the line on a scale: --columns 'rating=stars>=4'."
        )


def announce(inputs: Inputs) -> None:
    """Say which loss was chosen and, for KTO, how much each kind of rating counts."""
    method, rows = inputs.objective, recipe.count_preferences(inputs.data.train)
    say(f"Loss: {' '.join(f'--{flag} {value}' for flag, value in method.settings().items())}")
    if not isinstance(method, losses.KTO):
        return
    good, bad = method.desirable_weight, method.undesirable_weight
    say(f"Ratings: {rows.good:,} good, with a weight of {good:g} each, and {rows.bad:,} bad, with {bad:g}.")
    if not 1 / _WORST_BALANCE <= rows.good * good / (rows.bad * bad) <= _WORST_BALANCE:
        say(
            "Warning: with these weights, the model will mostly learn from one kind of rating. A new run evens them "
            "out, unless --desirable_weight or --undesirable_weight is given."
        )
