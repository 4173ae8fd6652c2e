"""The flags that choose a loss, and holding that choice against the data."""

import losses

from common.base.console import UserError, say
from common.base.parser import Parser, number
from common.options.recipe_flags import Flags
from common.readers.preferences import Counts
from common.recipe import Inputs
from common.tokenized import preferences

METHODS = {method.name: method for method in (losses.DPO, losses.SimPO, losses.ORPO, losses.KTO)}
_SETTINGS = ("beta", "sft_weight", "simpo_gamma", "desirable_weight", "undesirable_weight")
_WORST_BALANCE = 2  # of the weighted good and bad answers, either way


def add_flags(parser: Parser) -> None:
    add, positive, weight = parser.add_argument_group("preferences").add_argument, number(float, 1e-6), number(float, 0)
    methods = f"{', '.join(METHODS)} (auto: dpo for pairs, kto for rated answers)"
    add("--method", type=str.lower, choices=["auto", *METHODS], metavar="NAME", help=methods)
    add("--beta", type=positive, metavar="X", help="how strongly a margin counts (0.1; simpo 2)")
    add("--sft_weight", type=weight, metavar="X", help="of an added supervised loss (1 for dpo and simpo, otherwise 0)")
    add("--simpo_gamma", type=weight, metavar="X", help="simpo's margin (1)")
    add("--desirable_weight", type=positive, metavar="X", help="of kto's good answers (1)")
    add("--undesirable_weight", type=positive, metavar="X", help="of kto's bad answers (1)")


def choose(flags: Flags, rows: Counts) -> losses.Method:
    """Return the loss that the flags ask for. Refuse one that does not fit the rows."""
    name = flags.method if flags.method != "auto" else "dpo" if rows.pairs else "kto"
    _require_fit(name, rows)
    given = {setting: getattr(flags, setting) for setting in _SETTINGS if getattr(flags, setting) is not None}
    if foreign := given.keys() - METHODS[name]().settings().keys():
        raise UserError(f"--{min(foreign)} has no effect on {name}. Leave it out, or choose another --method.")
    return METHODS[name](**given)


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
    """Say which loss was chosen, and warn if one kind of rating would outweigh the other."""
    method, rows = inputs.objective, preferences.count(inputs.data.train)
    say(f"Loss: {' '.join(f'--{flag} {value}' for flag, value in method.settings().items())}")
    if not isinstance(method, losses.KTO):
        return
    balance = rows.good * method.desirable_weight / (rows.bad * method.undesirable_weight)
    if not 1 / _WORST_BALANCE <= balance <= _WORST_BALANCE:
        if balance < 1:
            remedy = f"--desirable_weight {method.desirable_weight / balance:.3g}"
        else:
            remedy = f"--undesirable_weight {method.undesirable_weight * balance:.3g}"
        say(
            f"Warning: the ratings are out of balance, with {rows.good:,} good and {rows.bad:,} bad answers, so the "
            f"model will mostly learn from one kind. To even them out, pass {remedy}."
        )
