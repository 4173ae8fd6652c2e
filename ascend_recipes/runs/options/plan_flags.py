"""The flags of the plan and the trial."""

import atexit
import os
import shutil
import sys
import tempfile
from argparse import Namespace
from dataclasses import dataclass

from ascend_recipes.base import chips
from ascend_recipes.base.console import UserError
from ascend_recipes.base.parser import Parser, number
from ascend_recipes.base.ranks import Ranks


@dataclass(frozen=True)
class PlanOptions:
    """What decides a memory plan. Each field is the flag of that name."""

    max_length: int
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    micro_batch_tokens: int | None = None
    recompute: str = "auto"
    deepspeed: str | None = None
    quantize: str = "none"
    plain: bool = False
    optim: str | None = None
    plan: bool = False
    chip: str | None = None
    cards: int | None = None
    tokens_per_step: int | None = None
    step_cards: int | None = None  # no flag: the cards in the step's size, which a resumed run keeps
    zero_stage: int | None = None  # no flag: that of a resumed run, where 0 is none
    goes_on: bool = False  # no flag: whether it resumes, or starts from an adapter, and so keeps their quantisation


def add(parser: Parser) -> None:
    add = parser.add_argument_group("before you rent").add_argument
    add("--plan", action="store_true", help="print and write the memory plan, and train nothing")
    add(
        "--chip",
        metavar="NAME",
        help="with --plan: plan for this Ascend chip, such as Ascend910B2, and not for this machine",
    )
    add("--cards", type=number(int, 1), metavar="N", help="with --plan: how many cards (NPROC x NNODES)")
    add("--ignore_plan", action="store_true", help="train even if the plan says that the run does not fit")
    add("--trial", action="store_true", help="run five steps, print peak memory and hours, and save nothing")
    add("--peak_tflops", type=number(float, 0.001), metavar="X", help="of one card, for FLOPs utilisation (the chip's)")


def cards(is_only_a_plan: bool) -> int:
    """Count the run's cards. Under `--plan`, `run.sh` starts one process, and passes on how many it was asked for."""
    ranks = Ranks.current()
    if is_only_a_plan and not ranks.is_launched:
        return asked_for("NPROC") * asked_for("NNODES")
    return ranks.world_size


def asked_for(variable: str) -> int:
    """Return the number in NPROC or NNODES. A word, such as auto, stands for all the cards that torch sees."""
    word, torch = os.environ.get(variable, "1"), sys.modules.get("torch")
    if word.isdecimal():
        return max(1, int(word))
    return max(1, torch.accelerator.device_count()) if torch else 1


def check_and_resolve(flags: Namespace) -> None:
    """Refuse flags that contradict each other, and point a trial at a scratch folder. It is a part of parsing."""
    if (flags.chip or flags.cards) and not flags.plan:
        raise UserError("--chip and --cards go with --plan. A run uses this machine's cards, as many as NPROC says.")
    if flags.plan and flags.trial:
        raise UserError("--plan trains nothing, and --trial trains a little. Give one of them.")
    if flags.chip is not None:
        flags.chip = chips.named(flags.chip).name
    if flags.trial:  # it leaves the real folder alone, whatever that holds
        flags.output_dir = tempfile.mkdtemp(prefix="trial-")
        atexit.register(shutil.rmtree, flags.output_dir, ignore_errors=True)
        flags.save_strategy = flags.eval_strategy = "no"
        flags.patience = flags.resume_from_checkpoint = flags.do_eval = flags.eval_on_start = None
        flags.report_to, flags.load_best_model_at_end = ["none"], False
