"""Checking a merged model against the run, both as they are on the disk. One layer is in memory at a time."""

import functools
import json
import logging
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import PeftConfig, get_peft_model
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from common.base.console import UserError, say
from common.devices import quantize
from common.fast import recompute
from common.fetching import model_files
from common.tokenized.encoder import Encoder
from common.training import adapters, models

from _exporting.weight_files import EMBEDDING, HEAD, Weights, with_mean_rows
from _shared.finished_run import Run

_TOKENS = 128
_WRONG = 0.1  # divergence, in nats for each token. Rounding to bf16 gives about a hundredth of this
_TEXT = "The parcel left on Monday and took 3 days, so it arrived on Thursday. 包裹周一发出，三天后送到。"


@torch.no_grad()
def check(run: Run, base: Path, merged: Path, known: tuple[Tensor, Tensor] | None = None) -> None:
    """Compare the merged model's logits with the run's, and print the verdict. Refuse a gap that is too large.

    `known` are the run's logits for `compared_tokens`, with its adapter and without, if the caller has them.
    """
    say("Checking the result.")
    ids = compared_tokens(run)
    with tempfile.TemporaryDirectory(dir=merged.parent) as scratch:
        got = _from_disk(merged, scratch)(ids, use_cache=False).logits[0]
        if known:
            want, untuned = known
        elif run.is_adapter:
            model = _from_disk(base, scratch, adapter=run.weights)
            models.apply_yarn(model, run.yarn_factor)
            want, untuned = _with_and_without(model, ids)
        else:
            want, untuned = _from_disk(run.weights, scratch)(ids, use_cache=False).logits[0], None
    gap, same = _divergence(want, got), int((want.argmax(-1) == got.argmax(-1)).sum())
    reference = "base plus adapter" if run.is_adapter else "the run's own model"
    if not gap < _WRONG:
        raise UserError(
            f"The merged model differs from {reference} (divergence {gap:.2g}), so nothing was kept. Try --dtype fp32, "
            "or serve the run's folder as it is."
        )
    effect = 0 if untuned is None else _divergence(want, untuned)
    if effect and gap > max(effect / 10, 1e-6):
        verdict = (
            "Warning: the update is so small that rounding loses much of it. Merge again with --dtype fp16, which has "
            "more digits than bf16, or serve the adapter unmerged."
        )
    else:
        verdict = f"The merge is sound: it differs from {reference} by no more than rounding."
    print(
        f"{verdict}\nIn figures: logits differ by at most {(want - got).abs().max():.2g}, and the likeliest token is "
        f"the same at {same} of {len(want)} positions. The divergence is {gap:.1e}"
        + (f", where the adapter's whole effect is {effect:.1e}." if effect else "."),
        flush=True,
    )


def _with_and_without(model: Any, ids: Tensor) -> Any:
    """Return the logits with the adapter, and those without it.

    Both come from one pass over the disk, where PEFT can do that for this kind of adapter.
    """
    config = model.peft_config["default"]
    if not (config.target_parameters or config.use_dora or config.trainable_token_indices):
        return model(ids.repeat(2, 1), use_cache=False, adapter_names=["default", "__base__"]).logits
    with model.disable_adapter():
        untuned = model(ids, use_cache=False).logits[0]
    return model(ids, use_cache=False).logits[0], untuned


def _divergence(want: Tensor, got: Tensor) -> float:
    """Return the KL divergence between two sets of logits, in nats for each token."""
    want, got = (logits.double().log_softmax(-1) for logits in (want, got))
    return abs(float(torch.nn.functional.kl_div(got, want, reduction="batchmean", log_target=True)))


def compared_tokens(run: Run) -> Tensor:
    """Return the tokens to compare on: the end of a held-out row, where the adapter matters most, or a fixed text."""
    heldout, lines = run.folder / "heldout.jsonl", []
    if heldout.is_file():
        with heldout.open(encoding="utf-8") as file:
            lines = list(islice(file, 1))
    encoder = Encoder(run.tokenizer(), run.chat_settings.max_length)
    candidates = (encoder.encode(line).samples for line in [*lines, json.dumps({"text": _TEXT})])
    samples = next(filter(None, candidates))
    return torch.tensor([samples[0][0].ids[-_TOKENS:]])


def _from_disk(folder: Path, scratch: str, adapter: Path | None = None) -> Any:
    """Return the model in `folder`, in fp32. Each layer reads its weights when it runs, and then frees them."""
    files, config = Weights(folder), AutoConfig.from_pretrained(folder)
    if adapter and files.rows:
        config.get_text_config().vocab_size = adapters.vocabulary_rows(str(adapter), files.rows)
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    stored = {name: files.find(EMBEDDING if name == HEAD and is_tied else name) for name in model.state_dict()}
    if not all(key or files.experts(name) for name, key in stored.items()):
        model = _offloaded(folder, model, scratch)
        return _with_adapter(model, adapter) if adapter else model

    def fill(slots: list[tuple[Any, str, Any]], is_needed: bool, *_: Any) -> None:
        """Read these weights from the disk if `is_needed`, and otherwise free them."""
        for owner, name, key in slots:
            read, empty = files.stacked if files.experts(key) else files.__getitem__, getattr(owner, name)
            weight = read(key).float() if is_needed else empty.to("meta")
            if weight.shape != empty.shape:  # it lacks the rows of new tokens
                weight = with_mean_rows(weight, len(empty))
            setattr(owner, name, torch.nn.Parameter(weight, requires_grad=False))

    layers, units = set(recompute.layers(model)), dict[str, list[Any]]()
    for key, _ in model.named_parameters(remove_duplicate=False):
        *path, name = key.split(".")
        owners = [".".join(path[: depth + 1]) for depth in range(len(path))]
        unit = next((owner for owner in owners if model.get_submodule(owner) in layers), owners[-1])
        units.setdefault(unit, []).append((model.get_submodule(owners[-1]), name, stored[key] or key))
    adapted = _with_adapter(model, adapter) if adapter else model
    for unit, slots in units.items():  # by name, since PEFT's wrapper may read a weight and never call its owner
        model.get_submodule(unit).register_forward_pre_hook(functools.partial(fill, slots, True))
        model.get_submodule(unit).register_forward_hook(functools.partial(fill, slots, False))
    return adapted


def _offloaded(folder: Path, weightless: Any, scratch: str) -> Any:
    """Return the model in `folder`, with its large parts offloaded to the disk by transformers.

    This is for files that transformers rearranges as it loads, such as Mixtral's. It is slower than `_from_disk`, and
    maps the files whole.
    """
    parts = {name: part for name, part in weightless.named_modules() if name.count(".") == 1 or name == "lm_head"}
    is_small = {name: sum(weight.numel() for weight in part.parameters()) < 10**5 for name, part in parts.items()}
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)
    with model_files.loading(str(folder)):
        return AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            device_map={name: "cpu" if small else "disk" for name, small in is_small.items()},
            offload_folder=tempfile.mkdtemp(dir=scratch),
            trust_remote_code=False,
        )


def _with_adapter(model: Any, folder: Path) -> Any:
    """Return `model` with the adapter in `folder`. PEFT's own loader would copy every weight that is on the disk."""
    quantize.import_without_the_hub()
    config = PeftConfig.from_pretrained(str(folder))
    config.base_model_name_or_path = None
    adapted = get_peft_model(model, config, low_cpu_mem_usage=True).eval()
    named = {}
    for key, weight in adapters.weights(str(folder), model).items():  # in a model, the adapter's name is in each key
        if ".lora_" in key or key.endswith(".trainable_tokens_delta"):
            suffix = ".weight" if key.endswith((".weight", ".lora_magnitude_vector")) else ""
            named[f"{key.removesuffix('.weight')}.default{suffix}"] = weight.float()
    adapted.load_state_dict(named, strict=False, assign=True)
    return adapted
