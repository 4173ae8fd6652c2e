"""A recipe's whole command line: our flags and those of `TrainingArguments`."""

import argparse
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.fetching import adapter_config, clients
from ascend_recipes.base.parser import Parser, number
from ascend_recipes.data.files import sources
from ascend_recipes.runs.options import automatic, foreign_flags, plan_flags, stock_flags
from ascend_recipes.runs.options.flags import add_eval_fraction, add_model_flags, add_picture_flags, add_reading_flags

Adjust = Callable[[Parser], object]
# Given the name of a DeepSpeed config, the batch size and the number of cards, returns the flags that the config sets.
FlagsOfAConfig = Callable[[str, int, int], dict[str, Any]]
# Given the flags, returns the settings of the stopped run that they would resume.
StoppedRun = Callable[[argparse.Namespace], dict[str, Any]]

_DATA_FLAGS = ("data", "eval_data")
# The values of the flags that a recipe does not take unless its defaults name them.
_NOT_TAKEN = {
    "lora_rank": None,
    "lora_alpha": None,
    "lora_dropout": None,
    "lora_targets": None,
    "lora_routed_experts": False,
    "lora_variant": None,
    "add_tokens": None,
    "adapter": None,
    "quantize": "none",
    "tokens_per_step": None,
}
_SIZING_A_STEP = ("per_device_train_batch_size", "gradient_accumulation_steps")


class Flags(argparse.Namespace):
    """A recipe's parsed flags. They can't be changed; `replace` makes a changed copy."""

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"Parsed flags can't be changed. Use flags = flags.replace({name}=...).")

    def replace(self, **changes: Any) -> "Flags":
        if unknown := changes.keys() - vars(self).keys():
            raise AttributeError(f"There is no flag {min(unknown)}.")
        return Flags(**vars(self) | changes)


def parse(
    description: str | None,
    defaults: Mapping[str, Any],
    adjust: Adjust | None = None,
    argv: Sequence[str] | None = None,
    can_generate: bool = False,
    flags_of_a_config: FlagsOfAConfig | None = None,
    stopped_run: StoppedRun | None = None,
) -> Flags:
    """Read and check the command line.

    A recipe takes LoRA's flags if `defaults` has a `lora_rank`, and `--lora_variant`, `--add_tokens` and `--quantize`
    if it has those. `adjust` gets the finished parser, to add the recipe's own flags. With `can_generate`,
    --metric_for_best_model takes any score.
    """
    defaults = foreign_flags.with_our_names(defaults)
    parser = _make_parser(description, defaults, adjust)
    flags = _read(parser, argv, flags_of_a_config, stopped_run)
    _fill_lists(flags, parser, defaults)
    stock_flags.check_and_resolve(flags, can_generate)
    sources.require_existing(flags.data + (flags.eval_data or []))
    plan_flags.check_and_resolve(flags)
    return Flags(**_NOT_TAKEN | vars(flags))


def _make_parser(description: str | None, defaults: Mapping[str, Any], adjust: Adjust | None) -> Parser:
    parser = _RecipeParser(description)
    add = parser.add_argument_group("data").add_argument
    paths: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "PATH"}
    add("--data", **paths, required=not defaults.get("data"), help="files, folders, a prepared folder or a hub id")
    add("--eval_data", **paths, help="rows to evaluate on, in place of a held-out share")
    add_eval_fraction(parser.group("data"))
    add_reading_flags(parser)
    if "max_image_tokens" in defaults:
        add_picture_flags(parser)
    add_model_flags(parser)
    clients.add_flag(parser.group("model"))

    add = parser.add_argument_group("running").add_argument
    add("--dtype", choices=["auto", "bf16", "fp16", "fp32"], default="auto", help="precision (%(default)s)")
    add("--recompute", type=_recompute, default="auto", metavar="auto|all|none|N", help="layers to recompute (auto)")
    add("--plain", action="store_true", help="stock attention and loss, one sample at a time")
    add("--patience", type=number(int, 1), metavar="N", help="stop after N evaluations with no better held-out score")
    add("--free_answers", action="store_true", help="score the held-out answers without holding them to labels or keys")
    if "tokens_per_step" in defaults:
        add(
            "--tokens_per_step",
            type=stock_flags.auto_or_a_count,
            metavar="N",
            help="on all cards; auto is for plain text",
        )
    if "quantize" in defaults:
        add("--quantize", choices=["none", "nf4", "int8"], help="how the frozen base is held (%(default)s)")

    add = parser.add_argument_group("LoRA").add_argument
    if "lora_rank" in defaults:
        add("--lora_rank", type=number(int, 1), metavar="N", help="(%(default)s)")
        add("--lora_alpha", type=number(int, 1), metavar="N", help="(%(default)s)")
        add("--lora_dropout", type=number(float, 0, 0.99), metavar="X", help="(%(default)s)")
        add("--lora_targets", nargs="+", metavar="NAME", help="layers, such as q_proj,v_proj (%(default)s)")
    if "lora_routed_experts" in defaults:
        add("--lora_routed_experts", action="store_true", help="in a mixture of experts, on every routed one too")
    if "all_weights" in defaults:
        add("--all_weights", action="store_true", help="train every weight, and no adapter")
    if "lora_variant" in defaults:
        add("--lora_variant", choices=adapter_config.VARIANTS, metavar="NAME", help="%(choices)s (%(default)s)")
    if "add_tokens" in defaults:
        add("--add_tokens", nargs="+", metavar="A,B", help="new tokens, whose rows are trained too")
    if "lora_rank" in defaults:
        add("--adapter", metavar="RUN", help="start from this run's adapter, with its model and LoRA's settings")

    parser.group("model").add_argument(
        "--yarn_factor", type=_yarn_factor, metavar="X", help="read X times the model's native length, with YaRN"
    )
    plan_flags.add(parser)
    stock_flags.add(parser)
    if adjust:
        adjust(parser)
    if unknown := defaults.keys() - {action.dest for action in parser._actions}:
        lines = [f"The recipe sets {name}, which is no flag{parser.hint_for(f'--{name}')}." for name in sorted(unknown)]
        raise UserError("\n".join([*lines, "Correct it in train.py."]))
    lists = _flags_that_add_up(parser)
    parser.set_defaults(**{name: value for name, value in defaults.items() if name not in lists})
    return parser


def _flags_that_add_up(parser: Parser) -> list[str]:
    """Return the flags, such as --data, that may be given twice. argparse would add their values to a default."""
    return [action.dest for action in parser._actions if isinstance(action, argparse._ExtendAction)]


def _fill_lists(flags: argparse.Namespace, parser: Parser, defaults: Mapping[str, Any]) -> None:
    """Give each such flag that was left out the recipe's default, which is one value or a list."""
    for name in _flags_that_add_up(parser):
        if getattr(flags, name) is None and (default := defaults.get(name)):
            values = default if isinstance(default, list | tuple) else [default]
            setattr(flags, name, [_data_of_the_script(value) if name in _DATA_FLAGS else value for value in values])


def _data_of_the_script(name: str | Path) -> str:
    """Return a path that the script names. One that is not in the current folder may lie beside the script."""
    beside = Path(sys.argv[0]).parent / name
    return str(beside if beside.exists() and not Path(name).exists() else name)


def _read(
    parser: Parser, argv: Sequence[str] | None, flags_of_a_config: FlagsOfAConfig | None, stopped_run: StoppedRun | None
) -> argparse.Namespace:
    """Parse, with the settings of a stopped run, of `--adapter` and of a DeepSpeed config in place of the defaults."""
    flags = parser.read(argv)
    began_with = stopped_run(flags) if stopped_run and not flags.trial else {}
    if vars(flags).get("all_weights"):
        flags = _without_lora(parser, argv)
    flags = _with_its_own_layers(parser, argv, flags, began_with)
    if adapter := vars(flags).get("adapter"):
        inherited = {name: value for name, value in adapter_config.settings(adapter).items() if value}
        if "add_tokens" in inherited and "add_tokens" not in flags:
            raise UserError(f"{adapter} was trained with --add_tokens, which this recipe lacks. Use qwen2.5-7b-lora.")
        parser.set_defaults(**inherited)
        flags = parser.read(argv)
        if "add_tokens" in inherited and _listed(flags.add_tokens) != inherited["add_tokens"]:
            raise UserError(
                f"{adapter} brings its own tokens, so leave out --add_tokens. To add others, merge it, and give the "
                "result as --model."
            )
    if _has_lora_on_routed_experts(flags):
        parser.set_defaults(lora_dropout=0.0)
        flags = parser.read(argv)
        if flags.lora_dropout:
            raise UserError("PEFT has no dropout for LoRA on routed experts. Leave out --lora_dropout.")
    if flags_of_a_config and flags.deepspeed != "auto" and not stock_flags.is_off(flags.deepspeed):
        flags = _with_the_values_of_its_zero_config(parser, argv, flags, flags_of_a_config)
    if vars(flags).get("tokens_per_step"):
        _choose_how_a_step_is_sized(parser, argv, flags)
    if flags.save_total_limit == automatic.AUTO:  # or a resumed run would remove what it was told to keep
        flags.save_total_limit = began_with.get("save_total_limit", automatic.AUTO)
    if "add_tokens" in flags:
        flags.add_tokens = _listed(flags.add_tokens) or None
    if isinstance(vars(flags).get("lora_targets"), list):
        names = re.findall(r"[^\s,，]+", " ".join(flags.lora_targets))
        flags.lora_targets = "all-linear" if names in (["all-linear"], ["all"], []) else names
        flags.lora_targets = automatic.AUTO if names == [automatic.AUTO] else flags.lora_targets
    return flags


def _without_lora(parser: Parser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse again for --all_weights, with the defaults of full tuning. Refuse the flags that only LoRA takes."""
    of_lora = {name: value for name, value in _NOT_TAKEN.items() if name != "tokens_per_step"}
    parser.set_defaults(**of_lora, save_total_limit=automatic.AUTO)
    flags = parser.read(argv)
    if given := [name for name, value in of_lora.items() if getattr(flags, name) != value]:
        merging = " To start from an adapter, merge it, and give the result as --model." if flags.adapter else ""
        raise UserError(f"--all_weights trains no adapter, so leave out --{given[0]}.{merging}")
    return flags


def _has_lora_on_routed_experts(flags: argparse.Namespace) -> bool:
    targets = str(vars(flags).get("lora_targets"))
    is_named = any(re.search(rf"(?<!\w){re.escape(name)}", targets) for name in adapter_config.ROUTED_EXPERTS)
    adapter = vars(flags).get("adapter")
    is_inherited = adapter and adapter_config.read(adapter).get("target_parameters")
    return bool(is_named or is_inherited or vars(flags).get("lora_routed_experts"))


def _choose_how_a_step_is_sized(parser: Parser, argv: Sequence[str] | None, flags: argparse.Namespace) -> None:
    """Have a batch size from the command line take the place of the recipe's --tokens_per_step."""
    now = {name: parser.get_default(name) for name in (*_SIZING_A_STEP, "tokens_per_step")}
    parser.set_defaults(**dict.fromkeys(now))
    typed = vars(parser.read(argv))
    parser.set_defaults(**now)
    given = [name for name in _SIZING_A_STEP if typed[name] is not None]
    if given and typed["tokens_per_step"] not in (None, automatic.AUTO):
        raise UserError(f"--tokens_per_step and --{given[0]} both size a step. Give only one of them.")
    if given:
        flags.tokens_per_step = None


def _with_its_own_layers(
    parser: Parser, argv: Sequence[str] | None, flags: argparse.Namespace, began_with: dict[str, Any]
) -> argparse.Namespace:
    """Parse again, for a stopped run whose adapter is on other layers than the default."""
    targets = began_with.get("lora_targets")
    if vars(flags).get("lora_targets") not in (automatic.AUTO, "all-linear") or not targets or flags.adapter:
        return flags
    if not isinstance(targets, list):
        parser.set_defaults(lora_targets=targets)
        return parser.read(argv)
    parser.set_defaults(lora_targets=targets, lora_rank=began_with["lora_rank"])
    again = parser.read(argv)
    say(f"The run keeps its adapter's shape: --lora_targets {','.join(targets)} --lora_rank {again.lora_rank}")
    return again


def _with_the_values_of_its_zero_config(
    parser: Parser, argv: Sequence[str] | None, flags: argparse.Namespace, flags_of_a_config: FlagsOfAConfig
) -> argparse.Namespace:
    """Parse again, with the values of the DeepSpeed config in place of the recipe's defaults."""
    cards = flags.cards or plan_flags.cards(flags.plan)
    if not (values := flags_of_a_config(flags.deepspeed, flags.per_device_train_batch_size, cards)):
        return flags
    parser.set_defaults(**values)
    if "tokens_per_step" in flags and values.keys() & set(_SIZING_A_STEP):
        parser.set_defaults(tokens_per_step=None)
    again = parser.read(argv)
    if taken := [f"--{name} {value}" for name, value in values.items() if vars(again)[name] != vars(flags)[name]]:
        say(f"From {flags.deepspeed}: {' '.join(taken)}")
    return again


def _listed(words: str | list[str] | None) -> list[str]:
    """Return the different items of a flag that takes several, with commas or as words of their own."""
    items = re.split("[,，]", words if isinstance(words, str) else ",".join(words or ()))
    return list(dict.fromkeys(filter(None, map(str.strip, items))))


class _RecipeParser(Parser):
    """`--help` leaves out the rarer flags of `TrainingArguments`, of which there are some sixty."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description)
        self.usage = "bash run.sh --data PATH [flags]"
        self.add_argument("--help_all", action=_HelpAll, nargs=0, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
        self._option_string_actions["--help"].help = argparse.SUPPRESS  # the last line of the help covers both

    def format_help(self) -> str:
        stock_flags.shorten_help(self)
        self.explain_anew("--free_answers", argparse.SUPPRESS)
        return f"{super().format_help()}\nDefaults are in brackets. --help_all lists the other flags of transformers.\n"


class _HelpAll(argparse.Action):
    def __call__(self, parser: Any, *_: Any, **__: Any) -> None:
        print(Parser.format_help(parser), end="")  # which is not shortened
        parser.exit()


def _yarn_factor(text: str) -> float | None:
    factor = number(float, 1, 1024)(text)
    return None if factor == 1 else factor


def _recompute(text: str) -> str:
    if not re.fullmatch("auto|all|none|[0-9]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, all, none or a number of layers")
    return text
