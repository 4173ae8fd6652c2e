"""A finished run's output folder, read for what the tools need to know."""

import contextlib
import functools
import json
from argparse import Namespace
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedTokenizerBase

from ascend_recipes.base.commands import quoted, tool
from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.fetching import model_files, yarn
from ascend_recipes.base.parser import Remembered, pick
from ascend_recipes.data.answer_sets.answer_set import AnswerSet
from ascend_recipes.data.kinds.known import kind_in
from ascend_recipes.data.kinds.row_kind import RowKind
from ascend_recipes.data.pictures import formats
from ascend_recipes.data.pictures.formats import PictureFormat
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.samples import labels
from ascend_recipes.data.samples.run_data import shared_prompt
from ascend_recipes.runs.folder import outputs
from ascend_recipes.runs.serving import stock_files
from ascend_recipes.runs.serving.chat_settings import ChatSettings

MERGED_SUMMARY = "tuning.json"  # in a merged folder: what the tools need of the run's summary
SWEEP_RECORD = "sweep.json"  # in the folder of a run that won a sweep


@dataclass(frozen=True)
class FinishedRun:
    """A finished run: its folder, its trained weights, its summary and its base model."""

    folder: Path
    weights: Path  # the folder itself, or one of its checkpoints
    summary: dict[str, Any]
    base: str  # a folder or a hub id
    is_base_named: bool  # with --model
    hub: str | None = None

    @property
    def settings(self) -> dict[str, Any]:
        return self.summary["settings"]

    @property
    def yarn_factor(self) -> float | None:
        return self.settings.get("yarn_factor")

    @property
    def name(self) -> str:
        return self.folder.name if self.weights == self.folder else f"{self.folder.name}/{self.weights.name}"

    @property
    def base_weights(self) -> str:
        """A hash of part of the weights that the run was trained on, or "" if an older summary lacks it."""
        return self.summary.get("base_model", {}).get("weights") or ""

    @property
    def reasons(self) -> bool:
        """Whether it was trained, in most rows, to reason before it answers."""
        return self.chat_settings.mostly_reasons

    @property
    def kind(self) -> RowKind:
        return kind_in(self.settings)

    @functools.cached_property
    def picture_format(self) -> PictureFormat | None:
        """How it is given pictures, or None if it was trained on text alone."""
        return formats.recorded_in(self.settings)

    @property
    def picture_question(self) -> str | None:
        """What all training rows asked about their pictures, which may be "", or None if they differ in that."""
        return self.training_rows_fact("picture_question", None)

    def refuse_pictures(self, what: str) -> None:
        """Refuse a run that has learnt from pictures, for a result that could take none."""
        if self.picture_format:
            raise UserError(
                f"{self.name} has learnt from pictures, and {what} holds no vision tower. Merge it, and serve that "
                f"with vLLM: {tool('merge', quoted(self.folder), 'my-model')}"
            )

    @property
    def closes_reasoning(self) -> bool:
        """Whether its answers without reasoning were asked for with the template's thinking switched off."""
        return bool(self.settings.get("closes_reasoning"))

    @property
    def start_adapter(self) -> dict[str, str]:
        """The `folder` of the adapter that it started from and, but for release 0.1, a hash of its `weights`."""
        named = self.settings.get("adapter")
        return (self.summary.get("start_adapter") or {"folder": named}) if named else {}

    @property
    def chosen_checkpoint(self) -> str | None:
        """The name of the checkpoint with the best held-out score, if these weights are that one's."""
        best = self.summary.get("best_checkpoint")
        if self.weights != self.folder:
            return best if self.weights.name == best else None
        asked_for_the_best = self.settings.get("load_best_model_at_end") or self.settings.get("patience")
        return self.summary.get("delivered_checkpoint", best if asked_for_the_best else None)

    @property
    def chat_settings(self) -> ChatSettings:
        return replace(ChatSettings.of(self.summary), **self.prompt)

    @property
    def answer_set(self) -> AnswerSet:
        """The labels or the schema that its answers are held to."""
        training_rows = self.summary.get("training_rows", {})
        recorded, heldout = AnswerSet.of_a_summary(training_rows), self.folder / "heldout.jsonl"
        if "answer_set" in training_rows:
            return recorded
        if self.kind.model_answers:  # a reward may have accepted any wording
            return AnswerSet()
        # An earlier release did not record the spaces around its labels, but its held-out rows show them.
        records = map(json.loads, heldout.read_bytes().splitlines() if recorded and heldout.is_file() else [])
        return recorded.spelt_as_in(text for record in records for text in labels.answers_as_written(record))

    @property
    def may_reason(self) -> bool:
        """Whether it may write some reasoning before an answer."""
        return self.chat_settings.has_reasoning or (self.kind.model_answers and not self.closes_reasoning)

    @functools.cached_property
    def reasons_unasked(self) -> bool:
        """Whether it learnt from a reward with its template's thinking left on, as Qwen3 then does."""
        if not self.kind.model_answers or self.closes_reasoning:
            return False
        return "<think>" in str(self.tokenizer().chat_template)

    @property
    def starts_by_reasoning(self) -> bool:
        """Whether it reasons before it answers a new question."""
        return self.reasons or self.reasons_unasked

    def makers_sampling(self) -> dict[str, Any]:
        """Return the sampling of its generation config. An unfinished adapter has only its base's."""
        has_its_own = (self.folder / "generation_config.json").is_file()
        return stock_files.makers_sampling(self.folder if has_its_own else self.config_folder())

    @property
    def is_merged(self) -> bool:
        """Whether it is a standalone model, and no run's own folder."""
        return not any((self.folder / name).is_file() for name in ("summary.json", outputs.UNDER_WAY))

    @property
    def has_lost_its_base(self) -> bool:
        """Whether it is a fully tuned run whose start has been deleted. Only a comparison with that needs it."""
        return self._is_base_gone and not (self.is_adapter or self.is_merged or self.is_base_named)

    @property
    def _is_base_gone(self) -> bool:
        return self.base.startswith("/") and not Path(self.base).exists()

    @property
    def is_adapter(self) -> bool:
        return (self.weights / "adapter_config.json").is_file()

    @property
    def prompt(self) -> dict[str, Any]:
        """Return the run's `system` and `tools`: as the flags gave them, or else those that all rows share."""
        shared, heldout = self.summary.get("training_rows"), self.folder / "heldout.jsonl"
        if shared is None:  # an older summary
            shared = shared_prompt(heldout.read_bytes().splitlines() if heldout.is_file() else [])
        return {name: self.settings.get(name) or shared[name] for name in ("system", "tools")}

    def training_rows_fact(self, name: str, default: Any) -> Any:
        """Return an entry of `Data.describe_training_rows`, or `default` if an older summary lacks it."""
        return self.summary.get("training_rows", {}).get(name, default)

    def read_options(self, options: Namespace, is_its_own: bool = False) -> ReadOptions:
        """Return how to read new rows as the run read its own, where the flags don't say otherwise.

        Rows that are `its_own`, the held-out ones, are clean already.
        """
        known = {name: vars(options).get(name) or self.settings.get(name) for name in ("system", "tools", "max_length")}
        for name in () if is_its_own else ("system", "tools"):
            if not known[name] and self.prompt[name]:
                known[name] = self.prompt[name]
                what = "system prompt" if name == "system" else name
                say(f"Rows that bring none get the {what} of the training rows.")
        reading = pick(ReadOptions, options, **known, model=self.base, closes_reasoning=self.closes_reasoning)
        if is_its_own:
            return reading
        columns = self._columns_beside(options.columns or {})
        return replace(reading, columns=columns, picture_question=self.picture_question)

    def _columns_beside(self, given: dict[str, str]) -> dict[str, str] | None:
        """Return the parts that --columns names, or else the run's. What either of the two ignores is ignored."""
        own = self.settings.get("columns") or {}
        columns = dict(given) if given.keys() - {"ignore"} else Remembered(own)
        if ignored := [one["ignore"] for one in (own, given) if one.get("ignore")]:
            columns["ignore"] = "+".join(dict.fromkeys(ignored))
        return columns or None

    def summary_once_merged(self) -> dict[str, Any]:
        """Return the contents of `MERGED_SUMMARY`, which name no file of the training data."""
        names = ["system", "tools", "max_length", "max_bad_fraction", "columns", "yarn_factor", "reads"]
        names += ["closes_reasoning", *(["max_image_tokens", "picture_format"] if self.picture_format else [])]
        if self.kind.model_answers:  # a reward of the user's own is a path, and is left out
            are_scores = not any(":" in name for name in self.settings["reward"])
            names += ["max_new_tokens", "reward", "reward_weights"] if are_scores else ["max_new_tokens"]
        return {
            "format_version": outputs.format_version_for(self.settings),
            "base_model": self.summary.get("base_model", {}) | {"name": self.base},
            "training_rows": {**self.summary.get("training_rows", {}), **self.prompt, "lowest_keys": ""},
            "settings": {"data": [], **{name: self.settings.get(name) for name in names}},
        }

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return formats.attach(model_files.load_tokenizer(str(self.folder)), self.picture_format)

    def config_folder(self) -> Path:
        """Return the folder with the model's config: for an adapter, its base's. No weights are fetched."""
        return self.base_folder(weights=False) if self.is_adapter else self.weights

    def config(self) -> Any:
        """Return the model's config, with the run's YaRN factor."""
        folder = str(self.config_folder())
        with model_files.loading(folder):
            return yarn.stretch(AutoConfig.from_pretrained(folder, trust_remote_code=False), self.yarn_factor)

    def base_tokenizer(self) -> PreTrainedTokenizerBase:
        """Return the base model's own tokenizer, which lacks any tokens that the run added."""
        if self.has_lost_its_base:  # full tuning adds none
            return self.tokenizer()
        return formats.attach(model_files.load_tokenizer(str(self.base_folder(weights=False))), self.picture_format)

    def base_on_this_machine(self) -> Path | None:
        """Return the folder of the weights that it was trained from, if that takes no download."""
        folder = model_files.on_this_machine(self.base) if self.base_weights else None
        return folder if folder and model_files.sample_of_weights(folder) == self.base_weights else None

    def base_folder(self, weights: bool = True) -> Path:
        """Return the base model's folder, fetched if need be.

        Weights other than those that the run was trained on are refused.
        """
        source = model_files.ModelSource(self.base, self.hub, model_files.TrainedOn.in_summary(self.summary))
        try:
            folder = source.unchecked_folder(weights)
        except UserError as error:
            if self.is_base_named:
                raise
            cause = "is no longer there" if self._is_base_gone else "can not be opened"
            detail = "" if self._is_base_gone else f" {error}"
            raise UserError(
                f"The run's base model, {self.base}, {cause}. If it has moved, say where it is now with --model "
                f"FOLDER.{detail}"
            ) from None
        if not (folder / "config.json").is_file():
            raise UserError(f"{folder} has no config.json. Give the base model's own folder with --model.")
        refuse_named_kernels(folder)
        if weights:
            source.require_unchanged(folder)
        return folder


def refuse_named_kernels(folder: Path) -> None:
    """Refuse a config that names a kernel on the Hub, which transformers would fetch and run as it builds the model."""

    def check(section: dict[str, Any]) -> dict[str, Any]:
        for key, value in section.items():
            if "_implementation" in key and "/" in str(value):
                raise UserError(
                    f"{folder / 'config.json'} names code to download and run, as {key!r}: {value!r}. "
                    "Remove that entry."
                )
        return section

    with contextlib.suppress(OSError, ValueError):  # whoever loads the config says what else is wrong with it
        json.loads((folder / "config.json").read_bytes(), object_hook=check)
