"""Making a run fit: choosing what the flags leave open, and finding the smallest changes when that is not enough."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

from ascend_recipes.memory.formulas import MemoryFormula, Setup
from ascend_recipes.runs.options.flags import piece_size

AUTO = -1  # a piece size or a number of recomputed layers that is left to us
GIB = 2**30
_LARGEST_PIECE = 8192  # that we choose; past it, a pass is no faster for each token
_LEAST_CHOSEN_PIECE = 2048  # smaller ones leave a card waiting for the host, so they are only advised
_LEAST_PIECE = 256
_PROCESS = 2 * GIB  # of the host, for Python, torch and the device's runtime
# Guesses at the time that each adds to a step, as a share of it. They only put advice in order.
_SLOWDOWN = {None: 0, "zero2": 0.05, "zero3": 0.2, "zero2_offload": 1, "zero3_offload": 1.5, "nf4": 0.3, "all": 0.4}
_CONFIGS: tuple[str | None, ...] = (None, "zero2", "zero3", "zero2_offload", "zero3_offload")


@dataclass(frozen=True)
class Remedy:
    changes: dict[str, Any]  # by the fields of `Setup`
    setup: Setup


@dataclass(frozen=True)
class Fitter:
    """Holds the estimates of a formula against the memory of a machine."""

    formula: MemoryFormula
    total: int  # bytes of one card. On a CPU, all processes share them
    host: int | None  # unknown, for a machine that is yet to be rented
    cards_in_a_machine: int = 8
    batch_size: int = 1
    limit: int | None = None  # in place of what the card has left beside the reserve
    zero_stage: int | None = None  # of a resumed run, which can't take up ZeRO or give it up
    may_quantize_beside_experts: bool = False

    def card(self, setup: Setup) -> int:
        return self.total // (self._cards_here(setup) if self.formula.device.type == "cpu" else 1)

    def reserve(self, setup: Setup) -> int:
        """Return what stays free: a tenth for fragments, workspaces and our own error, and a GiB for the runtime.

        A 310P needs another GiB, because the total that it reports still includes the driver's share.
        """
        runtime = 2 if self.formula.device.name.startswith("Ascend310P") else 1
        return self.card(setup) // 10 + runtime * GIB

    def available(self, setup: Setup) -> int:
        return self.card(setup) - self.reserve(setup) if self.limit is None else self.limit

    def peak(self, setup: Setup) -> int:
        estimate = self.formula.estimate(setup)
        return estimate.peak + estimate.offloaded if self.formula.device.type == "cpu" else estimate.peak

    def host_bytes(self, setup: Setup) -> int:
        """Return the host memory that each machine needs. A save passes the trained weights through the host."""
        on_host = self.peak(setup) if self.formula.device.type == "cpu" else self.formula.estimate(setup).offloaded
        return self._cards_here(setup) * (_PROCESS + on_host) + 4 * self.formula.shape.trained

    def obstacle(self, setup: Setup) -> str:
        """Return why the model's family can't run so on any card, or nothing."""
        shape = self.formula.shape
        if setup.quantize == "none" or not shape.experts or self.may_quantize_beside_experts:
            return ""
        return (
            f"--quantize {setup.quantize} can't quantise routed experts, and they are "
            f"{shape.experts / shape.frozen:.0%} of this model. It would cost accuracy, and save almost nothing."
        )

    def fits(self, setup: Setup) -> bool:
        if self.obstacle(setup):
            return False
        if setup.deepspeed and setup.quantize != "none" and self.formula.zero_configs.stage(setup.deepspeed) == 3:
            return False
        return self.peak(setup) <= self.available(setup) and (not self.host or self.host_bytes(setup) <= self.host)

    def default_piece(self, setup: Setup) -> int:
        work = self.formula.workload
        if self.formula.device.type == "cpu" and work.pictures.different:
            # There, a longer pass costs much memory and gains little speed.
            return max(_LEAST_PIECE, min(work.longest, setup.max_length))
        return piece_size(self.batch_size, setup.max_length)

    def _cards_here(self, setup: Setup) -> int:
        return min(setup.cards, self.cards_in_a_machine)

    def resolve(self, requested: Setup) -> Setup:
        """Fill in what `requested` leaves open, with the fastest choices that fit or, if none do, the leanest."""
        setup = self._resolve_flags(replace(requested, held_tokens=0))
        work = self.formula.largest_pass(setup)
        # Holding a trunk saves its second forward pass. It is for one process that recomputes nothing else either.
        can_hold = setup.cards == 1 and not setup.deepspeed and not setup.recompute and work.trunk <= work.computed
        holding = replace(setup, held_tokens=work.trunk)
        if not (can_hold and self._leaves_room(holding)):
            return setup
        # Under a `limit`, one recomputed layer is what keeps a run from holding.
        return holding if self.fits(holding) or requested.recompute != AUTO else replace(setup, recompute=1)

    def _leaves_room(self, setup: Setup) -> bool:
        """Whether a quarter of the available memory stays free. A small gain in speed is not worth a full card."""
        return self.peak(setup) <= 0.75 * (self.card(setup) - self.reserve(setup))

    def _resolve_flags(self, requested: Setup) -> Setup:
        options = [replace(requested, micro_batch_tokens=piece) for piece in self._pieces(requested)]
        if requested.recompute == AUTO:
            options = [replace(option, recompute=self.formula.shape.layers) for option in options]
        configs = self._configs(requested)
        by_config = [[replace(option, deepspeed=config) for option in options] for config in configs]
        options = next((options for options in by_config if any(map(self.fits, options))), [])
        if not options:
            return min((option for options in by_config for option in options), key=self.peak)
        # A smaller piece is chosen only if the usual one does not fit.
        fitting = options[:1] if self.fits(options[0]) else list(filter(self.fits, options))
        if requested.recompute != AUTO:
            return fitting[0]
        setup = min(map(self._recomputing_least, fitting), key=self.slowdown)
        while requested.micro_batch_tokens == AUTO and self.formula.device.type != "cpu":
            larger = replace(setup, micro_batch_tokens=2 * setup.micro_batch_tokens)
            is_fuller = self.formula.largest_pass(larger) != self.formula.largest_pass(setup)
            if not (is_fuller and self._leaves_room(larger) and larger.micro_batch_tokens <= _LARGEST_PIECE):
                break
            setup = larger
        return setup

    def leanest(self, setup: Setup) -> Setup:
        """Return the setup with the piece size and the recomputation that need the least memory."""
        pieces = [setup.micro_batch_tokens, *_sizes_below(setup.micro_batch_tokens)]
        recomputing = replace(setup, recompute=self.formula.shape.layers, held_tokens=0)
        options = (replace(recomputing, micro_batch_tokens=piece) for piece in pieces)
        return min(options, key=self.peak)

    def _pieces(self, requested: Setup) -> list[int]:
        """Return the piece sizes to choose from, with the usual one first."""
        if requested.micro_batch_tokens != AUTO:
            return [requested.micro_batch_tokens]
        usual = self.default_piece(requested)
        return [usual, *(size for size in _sizes_below(usual) if size >= _LEAST_CHOSEN_PIECE)]

    def _configs(self, requested: Setup) -> tuple[str | None, ...]:
        """Return the DeepSpeed configs to choose from, with the lightest first."""
        if requested.deepspeed != "auto":
            return (requested.deepspeed,)
        if self.zero_stage == 0:
            return (None,)
        if self.zero_stage:  # fewer cards may need a higher stage
            return tuple(name for name in _CONFIGS if name and self.formula.zero_configs.stage(name) >= self.zero_stage)
        if self.formula.device.type == "cpu":  # which gains nothing
            return (None,)
        if not self.formula.shape.frozen:  # full tuning gets 16-bit weights and fp32 masters only from DeepSpeed
            return _CONFIGS[1:]
        can_spread = requested.cards > 1 and requested.quantize == "none" and not self.formula.shape.has_new_tokens
        return (None, "zero3") if can_spread else (None,)

    def _recomputing_least(self, setup: Setup) -> Setup:
        return next(filter(self.fits, (replace(setup, recompute=count) for count in range(setup.recompute + 1))))

    def remedies(self, requested: Setup) -> list[Remedy]:
        """Return each set of changes that fits and has no change to spare.

        The fastest come first, then those that need more cards, and last those that cut rows.
        """
        options, found = self._options(requested), list[Remedy]()
        for names in (names for size in range(1, 5) for names in itertools.combinations(options, size)):
            if any(remedy.changes.keys() <= set(names) for remedy in found):
                continue
            choices = itertools.product(*(options[name] for name in names))
            trials = (dict(zip(names, values, strict=True)) for values in choices)
            tried = [Remedy(changes, self.resolve(replace(requested, **changes))) for changes in trials]
            found += sorted((remedy for remedy in tried if self.fits(remedy.setup)), key=self._cost)[:1]
        return sorted(found, key=self._cost)

    def _options(self, requested: Setup) -> dict[str, Any]:
        """Return the values that are worth trying for each field of `Setup`."""
        work, longest = (
            self.formula.largest_pass(self.resolve(requested)),
            min(self.formula.workload.longest, requested.max_length),
        )
        prompt = self.formula.workload.longest_prompt  # a row that is cut within its prompt has nothing to train
        can_shard = self.formula.device.type != "cpu" and self.formula.takes_deepspeed
        quantizations = ["nf4", "none"] if self.formula.shape.quantizable else []  # ZeRO-3 needs none
        configs = _CONFIGS if self.formula.shape.frozen or requested.deepspeed != "auto" else _CONFIGS[1:]
        return {
            "plain": [False] if requested.plain else [],
            "micro_batch_tokens": _sizes_below(work.computed),
            "recompute": [AUTO] if requested.recompute != AUTO else [],
            "quantize": [kind for kind in quantizations if kind != requested.quantize],
            "deepspeed": [name for name in configs if can_shard and name not in self._configs(requested)],
            "cards": [cards for cards in (2, 4, 8, 16, 32, 64) if can_shard and cards > requested.cards],
            "max_length": [size for size in _sizes_below(longest) if size > prompt],
        }

    def _cost(self, remedy: Remedy) -> tuple[float, ...]:
        return -remedy.setup.max_length, remedy.setup.cards, self.slowdown(remedy.setup)

    def slowdown(self, setup: Setup) -> float:
        """Guess the time that these settings add to a step, as a share of it."""
        work = self.formula.largest_pass(setup)
        # Recomputing every layer costs one more forward pass, and so does a trunk.
        repeated = setup.recompute / self.formula.shape.layers + work.trunk / (work.trunk + work.computed)
        # Each pass has its launches, and unpacks every quantised weight, however few tokens it has.
        for_each_pass = (64 if setup.quantize == "none" else 512) / work.computed
        chosen = _SLOWDOWN.get(setup.deepspeed, 0) + _SLOWDOWN.get(setup.quantize, 0) + setup.plain
        return chosen + _SLOWDOWN["all"] * repeated + for_each_pass


def _sizes_below(limit: int) -> list[int]:
    """Return the powers of two that are worth trying as a number of tokens, from the largest down."""
    return [2**power for power in range(20, 0, -1) if _LEAST_PIECE <= 2**power < limit]
