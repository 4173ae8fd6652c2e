"""A run's model before and after training, on one card or several, and generating with it."""

import functools
import gc
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model
from transformers import BitsAndBytesConfig, PreTrainedModel, PreTrainedTokenizerBase

from ascend_recipes.answers.generation.decoding import Decoder, NotANumber, require_finite
from ascend_recipes.answers.generation.local import Batching, LocalModel
from ascend_recipes.answers.generation.sampling import Reasoning, Sampling
from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.fetching import adapter_config, model_checks, model_files
from ascend_recipes.data.samples.vocabulary import stop_ids
from ascend_recipes.devices import hardware, overflow, quantize
from ascend_recipes.fast import lora, model_parts
from ascend_recipes.models import adapters, loading, new_tokens, preparing, spreading
from ascend_recipes.models.towers import features, tower
from ascend_recipes.runs.results.finished_run import FinishedRun


def with_adapter(model: PreTrainedModel, folder: Path) -> PeftModel:
    """Return `model` with the adapter in `folder`, ready for inference. Refuse an adapter that does not fit."""
    quantize.import_without_the_hub()
    with model_files.loading(str(folder)):
        config = PeftConfig.from_pretrained(str(folder))
        config.base_model_name_or_path, config.inference_mode = None, True
        new_tokens.set_rows(model, adapters.vocabulary_rows(str(folder), new_tokens.rows_of(model)))
        adapted = get_peft_model(model, config)
        if not adapters.fits(adapted, str(folder)):
            raise UserError(f"The adapter in {folder} does not fit this base model. Give the run's own as --model.")
        adapters.load(adapted, str(folder))
    return adapted.eval()


def _changes_the_base_itself(folder: Path) -> bool:
    """Whether loading this adapter changes the base, so that switching it off would not bring the base back."""
    with model_files.loading(str(folder)):
        config = adapter_config.read(folder)
        changed = adapter_config.extras(config).keys() & {"bias", "layer_replication"}
        return bool(changed or adapter_config.changes_the_base(config))


def _refuse_an_overflow() -> None:
    raise NotANumber(
        "The model's numbers overflow fp16, so its answers would be wrong. Use --dtype fp32, or --use_cpu."
    )


def reasoning_of(run: FinishedRun) -> Reasoning:
    """Return when a run's model reasons, and how it is then sampled."""
    return Reasoning(Sampling.for_reasoning(run.makers_sampling()), run.reasons_unasked)


class Models:
    """A run's base model and its tuned model, of which one is in use at a time.

    An adapter is switched on and off. Two whole models are loaded in turn, so that only one has to fit.
    """

    def __init__(
        self,
        run: FinishedRun,
        options: Namespace,
        longest: int = 1,
        device: hardware.Device | None = None,
        keeps_features: bool = False,
    ) -> None:
        model_checks.refuse_an_8_bit_export(run.weights)  # before the base model has answered for nothing
        self._run, self._plain, self._longest = run, options.plain, longest
        self._quantize = options.quantize or run.settings.get("quantize") or "none"
        self._device = device or hardware.choose_device(options.dtype, options.use_cpu)
        self.precision = self._device.precision
        if self._quantize != "none":
            self.precision += f", on {self._quantize} weights"
        self.tokenizer = run.tokenizer()
        self._model: Any = None
        self._adapted: Any = None
        self._is_tuned, self._keeps_features = True, keeps_features
        self._can_switch = run.is_adapter and not _changes_the_base_itself(run.weights)

    @functools.cached_property
    def base_tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer for the base model: the run's own, unless that has new tokens, which the base lacks."""
        own = self._run.base_tokenizer()
        return own if len(own) < len(self.tokenizer) else self.tokenizer

    @property
    def tokenizer_in_use(self) -> PreTrainedTokenizerBase:
        return self.tokenizer if self._is_tuned else self.base_tokenizer

    @property
    def model(self) -> PreTrainedModel:
        """The model that is in use, with any adapter's layers in it."""
        return self._model

    @property
    def decoder(self) -> Decoder:
        """What generates with the model that is in use."""
        return Decoder(self._model, stop_ids(self.tokenizer), self._plain)

    def answerer(self, batching: Batching) -> LocalModel:
        return LocalModel(self.decoder, self.tokenizer, batching, reasoning=reasoning_of(self._run))

    def cards_needed(self) -> int:
        """Return how many cards the tuned model takes. It loads no weights."""
        weightless = preparing.without_weights(str(self._run.config_folder()), self.base_tokenizer, 1)
        return spreading.cards_needed(weightless, self._device, self._quantize)

    def use(self, tuned: bool) -> None:
        """Switch to the tuned model or to the base, and load it if need be."""
        if self._model is None or (not self._can_switch and tuned != self._is_tuned):
            is_the_base = not tuned or self._run.is_adapter
            folder = self._run.base_folder() if is_the_base else self._run.weights
            self._model = self._adapted = None
            gc.collect()
            try:
                self._load(folder, self.base_tokenizer if is_the_base else self.tokenizer, tuned)
            except BaseException:
                self._model = None
                raise
        if self._adapted:
            layers = self._adapted.base_model
            if tuned:
                layers.enable_adapter_layers()
                if self._can_switch and self.fast.fused_lora:
                    lora.merge_in_fp32(model_parts.of(self._model).layers)
            else:
                layers.disable_adapter_layers()
        self._is_tuned = tuned

    def _load(self, folder: Path, tokenizer: PreTrainedTokenizerBase, tuned: bool) -> None:
        device = self._device
        weightless = preparing.without_weights(str(folder), tokenizer, self._longest, self._run.yarn_factor)
        cards = spreading.cards_needed(weightless, device, self._quantize)
        places = spreading.device_map(weightless, device, cards)
        quantize.require_readable(weightless, self._quantize, device.own)
        quantize.choose_kernels(self._quantize, device.own, device.dtype, self._plain)
        quantization, picture_format = self._quantization(), self._run.picture_format
        if picture_format and quantization:
            quantization.llm_int8_skip_modules = tower.UNQUANTISED
        if picture_format and cards > 1:
            places = dict.fromkeys(tower.names_in(weightless.config), device.own) | places
        if quantization:
            say(f"The weights are held as {self._quantize}. A merged model has the original ones (--quantize none).")
        with hardware.converting_on_the_host(device):
            self._model = loading.from_folder(
                folder, device.dtype, bool(picture_format), quantization_config=quantization, device_map=places
            )
        own_tower = tower.Tower.taken_from(self._model) if picture_format else None
        preparing.apply_yarn(self._model, self._run.yarn_factor)  # the base too, or it could not read the same rows
        if self._run.is_adapter and (tuned or self._can_switch):
            self._adapted = with_adapter(self._model, self._run.weights)
        self.fast = preparing.make_ready(self._model, self._longest, self._plain, device)
        if own_tower and picture_format:
            kept_for = folder if self._keeps_features else None
            features.give_sight(self._model, own_tower, picture_format, device, self._plain, kept_for)
        if cards > 1:
            spreading.return_to_the_first_card(self._model, device)
            self.fast = replace(self.fast, packing=False)  # a packed piece's layout and stored keys lie on one card
        if device.precision == "fp16" and not device.has_fused_attention:  # these chips give no infinity
            overflow.watch_each_pass(self._model, _refuse_an_overflow)

    def _quantization(self) -> BitsAndBytesConfig | None:
        """Return the config that the run's own `train.py` made, unless `--quantize` asks for another format."""
        as_trained, dtype = self._run.summary.get("quantization"), self._device.dtype
        if self._quantize == "none":
            return None
        if as_trained and self._quantize == self._run.settings.get("quantize"):
            return BitsAndBytesConfig.from_dict(as_trained | {"bnb_4bit_compute_dtype": dtype})
        if self._quantize == "int8":
            return BitsAndBytesConfig(load_in_8bit=True)
        return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)

    @torch.no_grad()
    def loss(self, piece: dict[str, Any]) -> float:
        """Return the loss of one piece."""
        inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device.own), piece)
        return require_finite(self._model(**inputs).loss.item())
