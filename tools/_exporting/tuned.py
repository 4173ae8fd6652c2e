"""A run's result as the weights of one whole model, each made when it is asked for."""

import functools
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig

from ascend_recipes.base.commands import tool
from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.fetching import adapter_config, model_files
from ascend_recipes.models import preparing, weight_names
from ascend_recipes.runs.results.finished_run import FinishedRun

from _exporting import parity, updates
from _exporting.weight_files import EMBEDDING, HEAD, Weights, with_mean_rows


class TunedWeights:
    """The tuned model's weights, by the names that its files will have.

    `names` are those in the source's files, and the head's if that can no longer share the embedding's weight. Each
    weight is rounded to `rounds_to`, or keeps its file's dtype while that is None.
    """

    def __init__(self, run: FinishedRun, dtype: torch.dtype | None = None) -> None:
        self.rounds_to, self.base = dtype, _checked_base(run)
        self.files = Weights(self.base if run.is_adapter else Path(model_files.fetch(str(run.weights))))
        if with_the_tower := _base_with_the_missing_tower(run):
            self.files.add_the_tower_of(Weights(with_the_tower))
        self.regains_its_tower = bool(with_the_tower)
        self.update = _update_of(run, self.files) if run.is_adapter else None
        config = AutoConfig.from_pretrained(self.files.folder, trust_remote_code=False)
        is_tied = any(getattr(one, "tie_word_embeddings", False) for one in (config, config.get_text_config()))
        self.unties = bool(self.update and self.update.changes_only_one_matrix and is_tied)
        self.rows = self.update.rows if self.update else self.files.rows

        self._sources, embedding = {name: name for name in self.files.sizes}, self.files.find(EMBEDDING)
        if self.unties and embedding and not self.files.find(HEAD):
            self._sources[HEAD] = embedding
        self._matrices = (embedding, self.files.find(HEAD) or HEAD) if embedding else ()
        self._targets = {self.files.find(name) or name: name for name in (self.update.targets if self.update else ())}
        if is_tied and not self.unties and embedding in self._targets and HEAD in self._sources:
            self._targets.setdefault(HEAD, self._targets[embedding])  # some makers store the tied head too
        if missing := self._targets.keys() - self._sources.keys():
            raise UserError(
                f"The base model has no {min(missing)}, which the adapter changes. Give its own as --model."
            )
        self.names = list(self._sources)

    def shape(self, name: str) -> tuple[int, ...]:
        shape = self.files.shapes[self._sources[name]]
        return (self.rows, *shape[1:]) if name in self._matrices else shape

    @functools.cached_property
    def count(self) -> int:
        return sum(torch.Size(self.shape(name)).numel() for name in self.names)

    @property
    def dtype(self) -> torch.dtype:
        return self.rounds_to or self.files.dtype

    def __getitem__(self, name: str) -> Tensor:
        weight = self.unrounded(name)
        if not weight.is_floating_point():
            return weight
        own = self.files.dtypes[self._sources[name]]
        is_kept_wide = own.itemsize > self.files.dtype.itemsize  # by its maker, as a router's bias is
        return weight.to(own if is_kept_wide else self.rounds_to or own)

    def unrounded(self, name: str) -> Tensor:
        """Return a weight in a precision that holds its update, for a caller that rounds it once."""
        weight = self.files[self._sources[name]]
        if name in self._matrices and len(weight) < self.rows:
            weight = with_mean_rows(weight, self.rows)
        return self.update.merged(self._targets[name], weight) if self.update and name in self._targets else weight


def _checked_base(run: FinishedRun) -> Path:
    """Return the folder that has the maker's config: the base's, with its weights if they are needed."""
    if run.is_merged or run.has_lost_its_base:
        return run.folder
    preparing.without_weights(str(run.base_folder(weights=False)), run.base_tokenizer(), 1)  # refuses a quantised base
    if run.settings.get("quantize", "none") != "none":
        say(
            f"The adapter was trained on {run.settings['quantize']} weights, and goes into the original ones, since "
            f"rounding again would lose it. Once it is served, {tool('evaluate', 'RUN --endpoint URL')} compares "
            "the two."
        )
    return run.base_folder(weights=run.is_adapter)


def _base_with_the_missing_tower(run: FinishedRun) -> Path | None:
    """Return the base's folder, if it has a vision tower that full tuning has left out. Servers expect that."""
    if run.is_adapter or run.is_merged or weight_names.is_beside_a_tower(run.weights):
        return None
    base = run.base_on_this_machine()
    return base if base and weight_names.is_beside_a_tower(base) else None


def _update_of(run: FinishedRun, base: Weights) -> updates.SavedAdapter | updates.MergedByPeft:
    config = adapter_config.read(run.weights)
    adapter_config.require_the_original_base(config)
    if updates.is_known(config):
        return updates.SavedAdapter(run.weights, base)
    return updates.MergedByPeft(run, base, parity.compared_tokens(run))
