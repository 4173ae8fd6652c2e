"""Checking that a merged or exported model gives the run's logits, and that rounding has not lost the update."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ascend_recipes.base.console import UserError
from ascend_recipes.models import preparing
from ascend_recipes.runs.results.finished_run import FinishedRun
from common.tokenization.encoder import Encoder

from _exporting import streamed
from _exporting.weight_files import EMBEDDING, HEAD, Weights

if TYPE_CHECKING:
    from _exporting.tuned import TunedWeights

_TOKENS = 128
_WRONG = 0.1  # divergence, in nats for each token. Rounding to bf16 gives about a hundredth of this
_NEGLIGIBLE = 1e-6  # divergence
_MAY_BE_LOST = 0.1  # of the update's effect
_TEXT = "The parcel left on Monday and took 3 days, so it arrived on Thursday. 包裹周一发出，三天后送到。"


@dataclass(frozen=True)
class Comparison:
    """The logits of a result, beside the run's own."""

    got: Tensor
    want: Tensor
    effect: float  # the divergence of the base from the run, or 0 if that is not known

    @property
    def gap(self) -> float:
        return _divergence(self.want, self.got)

    @property
    def is_wrong(self) -> bool:
        return not self.gap < _WRONG

    def loses_the_update(self, share: float = _MAY_BE_LOST) -> bool:
        """Whether the result is further from the run than that share of the way to the base."""
        return bool(self.effect) and not self.gap <= max(share * self.effect, _NEGLIGIBLE)

    def in_figures(self) -> str:
        same = int((self.want.argmax(-1) == self.got.argmax(-1)).sum())
        effect = f", where the training's whole effect is {self.effect:.1e}" if self.effect else ""
        return (
            f"In figures: logits differ by at most {(self.want - self.got).abs().max():.2g}, and the likeliest token "
            f"is the same at {same} of {len(self.want)} positions. The divergence is {self.gap:.1e}{effect}."
        )

    def refusal(self, dtype: str, remedy: str) -> UserError:
        """Return the error for a given `--dtype` that loses the update."""
        return UserError(
            f"The update is so small that rounding to {dtype} loses much of it, so nothing was kept. {remedy}\n"
            f"{self.in_figures()}"
        )


class Reference:
    """What the run itself computes for a few tokens. Results are compared with that."""

    @torch.no_grad()
    def __init__(self, run: FinishedRun, weights: "TunedWeights", scratch: Path, is_rounded: bool) -> None:
        """Compute the run's logits, and the base's for an adapter or if the result `is_rounded`. Write in `scratch`."""
        self._run, self._weights, self._scratch, self._ids = run, weights, scratch, compared_tokens(run)
        untuned = None
        if known := getattr(weights.update, "logits", None):
            self._want, untuned = known
        elif run.is_adapter:
            with tempfile.TemporaryDirectory(dir=scratch) as room:
                model = streamed.from_disk(weights.base, Path(room), adapter=run.weights)
                preparing.apply_yarn(model, run.yarn_factor)
                self._want, untuned = _with_and_without(model, self._ids)
        else:
            self._want = self._logits_of(run.weights)
            base = run.base_on_this_machine() if is_rounded else None
            if base and Weights(base).rows == weights.rows:
                untuned = self._logits_of(base, run.yarn_factor)
        self._effect = 0.0 if untuned is None else _divergence(self._want, untuned)

    def compare_with_folder(self, folder: Path) -> Comparison:
        return Comparison(self._logits_of(folder), self._want, self._effect)

    @torch.no_grad()
    def compare_with_rounded(self, rounded: Callable[[Tensor], Tensor]) -> Comparison:
        """Compare with a dense model that has each of the run's weights as `rounded` returns it."""
        weights, config = self._weights, self._run.config()
        config.vocab_size = weights.rows
        is_tied = config.tie_word_embeddings and not weights.unties

        def read(name: str) -> Tensor:
            name = EMBEDDING if name == HEAD and is_tied else name
            return rounded(weights.unrounded(weights.files.find(name) or name))

        got = streamed.from_function(config, read)(self._ids, use_cache=False).logits[0]
        return Comparison(got, self._want, self._effect)

    @torch.no_grad()
    def _logits_of(self, folder: Path, yarn_factor: float | None = None) -> Tensor:
        with tempfile.TemporaryDirectory(dir=self._scratch) as room:
            model = streamed.from_disk(folder, Path(room))
            preparing.apply_yarn(model, yarn_factor)
            return model(self._ids, use_cache=False).logits[0]


def _with_and_without(model: Any, ids: Tensor) -> Any:
    """Return the logits with the adapter, and those without it.

    Both come from one pass over the disk, where PEFT can do that for this kind of adapter.
    """
    config = model.peft_config["default"]
    flattens_rows = "shared_expert." in " ".join(model.base_model.targeted_module_names)  # as Qwen3.5's does
    if not (config.target_parameters or config.use_dora or config.trainable_token_indices or flattens_rows):
        return model(ids.repeat(2, 1), use_cache=False, adapter_names=["default", "__base__"]).logits
    with model.disable_adapter():
        untuned = model(ids, use_cache=False).logits[0]
    return model(ids, use_cache=False).logits[0], untuned


def _divergence(want: Tensor, got: Tensor) -> float:
    """Return the KL divergence between two sets of logits, in nats for each token."""
    want, got = (logits.double().log_softmax(-1) for logits in (want, got))
    return abs(float(torch.nn.functional.kl_div(got, want, reduction="batchmean", log_target=True)))


def _without_pictures(line: str) -> str:
    """Return a held-out row with only its text. The tower is not changed, so it need not be compared."""
    record = json.loads(line)
    for message in record.get("messages", ()):
        if isinstance(message["content"], list):
            message["content"] = "".join(part.get("text", "") for part in message["content"])
    return json.dumps(record, ensure_ascii=False)


def compared_tokens(run: FinishedRun) -> Tensor:
    """Return the tokens to compare on: the end of a held-out row, where the adapter matters most, or a fixed text."""
    heldout, lines = run.folder / "heldout.jsonl", []
    if heldout.is_file():
        with heldout.open(encoding="utf-8") as file:
            lines = list(islice(file, 1))
    settings = run.chat_settings
    encoder = Encoder(run.tokenizer(), settings.max_length, closes_reasoning=settings.closes_reasoning)
    samples = encoder.encode(_without_pictures(lines[0]), run.kind).samples if lines else []
    samples = samples or encoder.text(_TEXT).samples
    return torch.tensor([samples[0][0].ids[-_TOKENS:]])
