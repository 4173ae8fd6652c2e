"""LoRA's weights, as one fp32 row for each layer, and PEFT's files for them."""

import json
import math
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from ascend_recipes.base.console import UserError, first_line, say
from ascend_recipes.base.fetching import adapter_config

from fused import split

MASKS = 1021  # dropout masks that are drawn for a run; a prime


@dataclass(frozen=True)
class LoraOptions:
    """The adapter's settings. Each field is the flag of that name."""

    lora_rank: int
    lora_alpha: int
    lora_dropout: float
    lora_targets: str | list[str]
    adapter: str | None
    seed: int


class Adapter:
    """LoRA's weights and dropout for every layer.

    `projections` has the numbers of outputs and inputs of each of a layer's linear maps.
    """

    def __init__(self, projections: dict[str, tuple[int, int]], layers: int, options: LoraOptions) -> None:
        self._options, rank = options, options.lora_rank
        self.scaling, self.targets = options.lora_alpha / rank, _targets(projections, options.lora_targets)
        self._shapes: dict[str, tuple[int, int]] = {}
        for name in self.targets:
            outputs, inputs = projections[name]
            self._shapes |= {f"{name}.lora_A": (rank, inputs), f"{name}.lora_B": (outputs, rank)}
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        rng = np.random.default_rng(options.seed)
        # As in PEFT, A starts uniform and B at zero.
        bounds = [shape[1] ** -0.5 if name.endswith("A") else 0.0 for name, shape in self._shapes.items()]
        drawn = 2 * rng.random((layers, sum(self._sizes)), np.float32) - 1
        self.weights = Tensor(drawn * np.repeat(np.array(bounds, np.float32), self._sizes))
        widths = sorted({projections[name][1] for name in self.targets}) if options.lora_dropout else []
        self._masks = {width: _masks(rng, width, options.lora_dropout) for width in widths}
        if options.adapter:
            self.load(options.adapter)
            say(f"Starting from the adapter in {options.adapter}.")

    def matrices(self, row: Tensor, dtype: ms.Type) -> dict[str, Tensor]:
        """Return the A and B matrices in one layer's row of weights, by name."""
        parts = zip(self._shapes.items(), split(row, self._sizes), strict=True)
        return {name: part.reshape(shape).astype(dtype) for (name, shape), part in parts}

    def drop(self, x: Tensor, tokens: np.ndarray, *place: int) -> Tensor:
        """Return `x` after LoRA's dropout.

        A token's mask follows from its number and the `place`, so no recomputing, rank or resume can change it.
        """
        if not self._masks:
            return x
        order = np.random.default_rng([self._options.seed, *place]).permutation(MASKS)
        return x * ops.gather(self._masks[x.shape[1]], Tensor(order[tokens % MASKS]), 0).astype(x.dtype)

    def named(self, weights: Tensor) -> dict[str, np.ndarray]:
        """Return the matrices in `weights`, under PEFT's names."""
        named, ends = {}, list(accumulate(self._sizes))
        for number, row in enumerate(weights.asnumpy()):
            for (name, shape), part in zip(self._shapes.items(), np.split(row, ends), strict=False):
                named[f"base_model.model.model.layers.{number}.{name}.weight"] = part.reshape(shape)
        return named

    def save(self, folder: Path, base: str) -> None:
        """Write the adapter's config and weights as PEFT does."""
        options = self._options
        config: dict[str, object] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none"}
        config["base_model_name_or_path"] = base
        config |= {"r": options.lora_rank, "lora_alpha": options.lora_alpha, "lora_dropout": options.lora_dropout}
        names = {"target_modules": [name.partition(".")[2] for name in self.targets]}
        (folder / "adapter_config.json").write_text(json.dumps(config | names, indent=2), encoding="utf-8")
        save_file(self.named(self.weights), folder / "adapter_model.safetensors", {"format": "pt"})

    def load(self, folder: str) -> None:
        """Take the weights of the PEFT adapter in `folder`. Refuse one of other shapes or another alpha."""
        earlier, wanted = adapter_config.settings(folder), self.named(self.weights)
        if unusual := adapter_config.unusual(adapter_config.read(folder)):
            raise UserError(
                f"--adapter {folder} uses {unusual}, and this recipe has only plain LoRA. Merge it, and give the "
                "result as --model."
            )
        try:
            saved = load_file(Path(folder, "adapter_model.safetensors").expanduser())
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"The adapter in {folder} can't be read: {first_line(error)}. {adapter_config.GIVE}"
            ) from None
        ours, theirs = ({name: weight.shape for name, weight in one.items()} for one in (wanted, saved))
        if ours != theirs or earlier["lora_alpha"] != self._options.lora_alpha:
            raise UserError(
                f"The adapter in {folder} does not fit this run: it is for {earlier['model']}. Give that --model, and "
                "leave out --lora_rank, --lora_alpha and --lora_targets."
            )
        flat = np.concatenate([saved[name].ravel().astype(np.float32) for name in wanted])
        self.weights = Tensor(flat.reshape(self.weights.shape))


def _targets(projections: dict[str, tuple[int, int]], wanted: str | list[str]) -> list[str]:
    """Return the full names of the projections that --lora_targets asks for. Refuse an unknown name."""
    if wanted == "all-linear":
        return list(projections)
    short = {name: name.partition(".")[2] for name in projections}
    given = {wanted} if isinstance(wanted, str) else set(wanted)
    if unknown := given - {*short, *short.values()}:
        raise UserError(f"--lora_targets: this recipe has no {min(unknown)}. It has {', '.join(short.values())}.")
    return [name for name in projections if name in wanted or short[name] in wanted]


def _masks(rng: np.random.Generator, width: int, dropout: float) -> Tensor:
    """Return `MASKS` dropout masks. Each feature is dropped in the same number of them, and has a mean of exactly 1."""
    kept = np.arange(MASKS) >= round(dropout * MASKS)
    column = (kept / kept.mean()).astype(np.float32)[:, None]
    return Tensor(rng.permuted(np.tile(column, width), axis=0))
