"""A run's memory plan: its settings and sizes, as `plan.json` holds them and as the user reads them."""

import json
import os
import shlex
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from ascend_recipes.base.console import UserError, count, size
from ascend_recipes.devices import collectives
from ascend_recipes.memory.duration import Duration
from ascend_recipes.memory.fitting import Fitter, Remedy
from ascend_recipes.memory.formulas import Setup
from ascend_recipes.memory.pictures import KeptFeatures
from ascend_recipes.memory.workload import PassSize

FORMAT_VERSION = 1  # of plan.json
_PARTS = {
    "weights": "Weights",
    "tower": "Vision tower",
    "gradients": "Gradients",
    "optimizer": "Optimizer state",
    "activations": "Activations",
    "loss": "Loss",
    "buffers": "Buffers",
    "generation": "Generation",
}
_COSTS = {
    "--save_total_limit auto": "keeps only one checkpoint to resume from",
    "--save_only_model": "the run can't be resumed",
    "--save_strategy no": "the run can't be resumed, and delivers its last weights",
}


@dataclass(frozen=True)
class Plan:
    """The settings that a run takes, and what they need."""

    fitter: Fitter
    setup: Setup  # with nothing left open
    remedies: list[Remedy]  # if it does not fit
    disk: dict[str, int]  # bytes, by what they hold
    requested: Setup  # as the flags gave it, with what they left open
    less_disk: dict[str, int] = field(default_factory=dict)  # the bytes that each of these flags would save
    were_cards_typed: bool = False  # --cards then counts, and not NPROC
    duration: Duration | None = None  # once the length of the run is chosen
    features: KeptFeatures | None = None  # likewise, if it has pictures

    @property
    def peak_bytes(self) -> int:
        return self.fitter.peak(self.setup)

    @property
    def largest_pass(self) -> PassSize:
        return self.fitter.formula.largest_pass(self.setup)

    @property
    def least_bytes(self) -> int:
        """The peak with the leanest piece size and recomputation."""
        return min(self.peak_bytes, self.fitter.peak(self.fitter.leanest(self.setup)))

    @property
    def fits(self) -> bool:
        return self.fitter.fits(self.setup)

    @property
    def keeps_features(self) -> bool:
        """Whether the features of the pictures are kept on the disk."""
        return bool(self.features and not self.features.why_not)

    def with_its_features(self, epochs: float, is_for_this_machine: bool) -> "Plan":
        """Return the plan with its choice of whether the features of the pictures are kept on the disk."""
        formula = self.fitter.formula
        if not (formula.shape.tower and formula.workload.pictures.different):
            return self
        token_bytes = formula.shape.tower.levels * formula.shape.config.hidden_size * formula.device.dtype.itemsize
        other_files = sum(self.disk.values()) if is_for_this_machine else None
        features = KeptFeatures.decide(formula.workload.pictures, token_bytes, epochs, other_files)
        return replace(
            self, features=features, disk=self.disk | ({} if features.why_not else {"features": features.bytes})
        )

    def agreed_across_ranks(self, args: TrainingArguments) -> "Plan":
        """Return the plan with the smallest piece and the most recomputation that any rank chose.

        Unlike cards choose differently, and would then hang. All ranks must call this.
        """
        if args.world_size == 1:
            return self
        config = zlib.crc32(os.fsencode(Path(self.setup.deepspeed or "").name)) % 2**20
        own = torch.tensor([-self.setup.micro_batch_tokens, self.setup.recompute, config, -config])
        choices = collectives.all_reduce(own.float().to(args.device), maximum=True)  # of a negative, the minimum
        piece, recomputed, highest, lowest = (abs(int(choice)) for choice in choices.tolist())
        if highest != lowest:
            raise UserError("The machines chose different DeepSpeed configs. Give all the same --deepspeed.")
        return replace(self, setup=replace(self.setup, micro_batch_tokens=piece, recompute=recomputed))

    def write(self, folder: Path) -> None:
        fitter, setup = self.fitter, self.setup
        plan = {
            "format_version": FORMAT_VERSION,
            "fits": fitter.fits(setup),
            "peak_bytes": self.peak_bytes,
            "least_bytes": self.least_bytes,
            "available_bytes": fitter.available(setup),
            "reserve_bytes": fitter.reserve(setup),
            "parts": fitter.formula.estimate(setup).parts,
            "host_bytes": fitter.host_bytes(setup),
            "disk_bytes": self.disk,
            "duration": self.duration and vars(self.duration),
            "device_name": fitter.formula.device.name,
            "dtype": fitter.formula.device.precision,
            "settings": vars(setup),
            "largest_pass": vars(self.largest_pass),
            "advice": [
                {
                    "flags": _flags(one),
                    "cards": one.setup.cards,
                    "plain": one.setup.plain,
                    "peak_bytes": fitter.peak(one.setup),
                }
                for one in self.remedies
            ],
        }
        (folder / "plan.json").write_text(json.dumps(plan, indent=2) + "\n", encoding="utf-8")

    def table(self) -> str:
        """Return the parts of the estimate, as `--plan` prints them."""
        fitter, setup, formula = self.fitter, self.setup, self.fitter.formula
        parts = formula.estimate(setup).parts
        experts = formula.shape.experts / (formula.shape.frozen + formula.shape.trained)
        notes = {}
        if experts:
            notes["weights"] = f"routed experts are {experts:.0%} of the model"
        rows = [(_PARTS[name], amount, notes.get(name, "")) for name, amount in parts.items() if name in _PARTS] + [
            ("Peak", self.peak_bytes, "the parts don't all peak together"),
            ("Reserve", fitter.reserve(setup), "the runtime, fragments and this estimate's error"),
            ("Available", fitter.available(setup), f"of {size(fitter.card(setup))}"),
        ]
        host = f" of {size(fitter.host)}" if fitter.host else ""
        disk = ", ".join(f"{name} {size(amount)}" for name, amount in self.disk.items())
        lines = [
            f"Estimate for {self._where()}, in {formula.device.precision}:",
            *(f"  {title:<16}{size(amount):>11}  {note}".rstrip() for title, amount, note in rows),
            f"Host memory: {size(fitter.host_bytes(setup))}{host}, on each machine.",
            f"Disk: {size(sum(self.disk.values()))} ({disk}).",
            *(f"  {flag} saves {size(saved)}, but {_COSTS[flag]}." for flag, saved in self.less_disk.items()),
            *([self.features.sentence()] if self.features else []),
            f"Settings: {self._choices()}.",
            *([self.duration.describe()] if self.duration else []),
        ]
        return "\n".join(lines)

    def verdict(self) -> str:
        """Say whether the run fits and, if not, what would."""
        fitter, setup = self.fitter, self.setup
        is_rough = fitter.formula.shape.config.model_type not in fitter.formula.families
        rough = " For this family of models, that is rough." if is_rough else ""
        use = f"about {size(self.peak_bytes)} of the {size(fitter.available(setup))} available"
        if fitter.fits(setup):
            return f"The run fits {self._where()}: it takes {use}.{rough}{self._least()}"
        if self.peak_bytes <= fitter.available(setup):
            use = f"about {size(fitter.host_bytes(setup))} of the host's {size(fitter.host or 0)}"
        ways = "".join(f"\n  {self._describe(remedy)}" for remedy in self.remedies[:5])
        remedy = f"Each of these would fit:{ways}" if ways else "Choose a smaller --model, or a larger machine."
        cause = fitter.obstacle(setup) or f"The run does not fit {self._where()}: it needs {use}.{rough}"
        verdict = f"{cause} {remedy}"
        return f"{verdict}\n{fitter.formula.other_remedies}".rstrip()

    def next_to_try(self) -> str:
        """Return flags that need less memory, for a run whose memory ran out regardless, or nothing."""
        remedies = replace(self.fitter, limit=int(0.85 * self.peak_bytes)).remedies(self.setup)
        if not remedies:
            return ""
        resumable = [one for one in remedies if one.changes.keys() <= {"micro_batch_tokens", "recompute", "plain"}]
        remedy = (resumable or remedies)[0]
        named = ["recompute", "micro_batch_tokens"]  # or `auto` would fill the card again
        if remedy.setup.deepspeed:
            named.append("deepspeed")
        advice = _in_words(Remedy(dict.fromkeys(named) | remedy.changes, remedy.setup))
        return advice if resumable else f"{advice} (if there are checkpoints, in a new --output_dir)"

    def _least(self) -> str:
        """Say how little the run could take, since the plan fills a card on purpose."""
        if self.least_bytes > 0.9 * self.peak_bytes:
            return ""
        leanest = Remedy(dict.fromkeys(["recompute", "micro_batch_tokens"]), self.fitter.leanest(self.setup))
        return f" Run more slowly, it needs at least {size(self.least_bytes)} ({_flags(leanest)})."

    def _where(self) -> str:
        device, cards = self.fitter.formula.device, self.setup.cards
        if device.type == "cpu":
            return "this CPU" if cards == 1 else f"each of {cards} processes on this CPU"
        return f"one {device.name}" if cards == 1 else f"each of {cards} x {device.name}"

    def _choices(self) -> str:
        setup, formula = self.setup, self.fitter.formula
        recomputed = f"{setup.recompute} of {count(formula.shape.layers, 'layer')} recomputed"
        work = self.largest_pass
        passes = f"up to {work.computed:,} tokens in a pass"
        if work.trunk > work.computed:
            passes += f", behind the stored keys and values of up to {work.trunk:,}"
        deepspeed = f", DeepSpeed {setup.deepspeed}" if setup.deepspeed else ""
        return f"{recomputed}, {passes}{deepspeed}"

    def _describe(self, remedy: Remedy) -> str:
        setup, fitter = remedy.setup, self.fitter
        notes = [size(fitter.peak(setup))]
        if fitter.formula.estimate(setup).offloaded:
            notes.append(f"{size(fitter.host_bytes(setup))} of the host")
        if setup.deepspeed and "deepspeed" not in remedy.changes and self.requested.deepspeed == "auto":
            notes.append(f"under {setup.deepspeed}")
        if setup.recompute and "recompute" not in remedy.changes:
            notes.append(f"{setup.recompute} layers recomputed")
        if "max_length" in remedy.changes:
            notes.append("cuts longer rows, and skips those whose prompt fills it")
        return f"{_in_words(remedy, self.were_cards_typed)}  ({'; '.join(notes)})"


def _flags(remedy: Remedy) -> str:
    """Return the flags that make a remedy's changes."""
    words: list[str] = []
    for name in remedy.changes:
        if name not in ("cards", "plain"):
            value: Any = getattr(remedy.setup, name)
            words += [f"--{name}", "none" if value is None else str(value)]
    return shlex.join(words)


def _in_words(remedy: Remedy, were_cards_typed: bool = False) -> str:
    """Return a remedy's flags, and the two changes that no flag makes."""
    parts, cards = [_flags(remedy)], remedy.setup.cards
    if "cards" in remedy.changes:
        machines = f" NNODES={cards // 8}" if cards > 8 else ""
        launch = f"NPROC={min(cards, 8)}{machines}"
        parts.append(
            f"--cards {cards}, and {launch} to train" if were_cards_typed else f"on {cards} cards, with {launch}"
        )
    if "plain" in remedy.changes:
        parts.append("without --plain")
    return ", ".join(filter(None, parts))
