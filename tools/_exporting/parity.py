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
from transformers import AutoConfig, AutoModelForCausalLM

from common.base.console import UserError, say
from common.devices import quantize
from common.fast import recompute
from common.fetching import model_files
from common.tokenized.encoder import Encoder
from common.training import adapters, models

from _exporting.weight_files import EMBEDDING, HEAD, Weights
from _shared.finished_run import Run

_TOKENS = 128
_WRONG = 0.1  # divergence, in nats for each token. Rounding to bf16 gives about a hundredth of this
_TEXT = "The parcel left on Monday and took 3 days, so it arrived on Thursday. 包裹周一发出，三天后送到。"


@torch.no_grad()
def check(run: Run, base: Path, merged: Path) -> None:
    """Compare the merged model's logits with the run's and print the gap. Refuse a gap that is too large."""
    say("Checking the result.")
    ids = torch.tensor([_tokens(run)])
    with tempfile.TemporaryDirectory(dir=merged.parent) as scratch:
        got = _from_disk(merged, scratch)(ids, use_cache=False).logits[0]
        if run.is_adapter:
            model = _with_adapter(_from_disk(base, scratch), run.weights)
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
    print(
        f"Gap to {reference}: logits differ by at most {(want - got).abs().max():.2g}, and the likeliest token is the "
        f"same at {same} of {len(want)} positions. The divergence is {gap:.1e}"
        + (f", where the adapter's whole effect is {effect:.1e}." if effect else "."),
        flush=True,
    )
    if effect and gap > max(effect / 10, 1e-6):
        say(
            "Warning: the update is so small that rounding loses much of it. Merge again with more digits (--dtype "
            "fp16 in place of bf16, or fp32), or serve the adapter unmerged."
        )


def _with_and_without(model: Any, ids: torch.Tensor) -> Any:
    """Return the logits with the adapter, and those without it.

    Both come from one pass over the disk, except for an adapter on routed experts, where PEFT can't do that.
    """
    if not model.peft_config["default"].target_parameters:
        return model(ids.repeat(2, 1), use_cache=False, adapter_names=["default", "__base__"]).logits
    with model.disable_adapter():
        untuned = model(ids, use_cache=False).logits[0]
    return model(ids, use_cache=False).logits[0], untuned


def _divergence(want: torch.Tensor, got: torch.Tensor) -> float:
    """Return the KL divergence between two sets of logits, in nats for each token."""
    want, got = (logits.double().log_softmax(-1) for logits in (want, got))
    return abs(float(torch.nn.functional.kl_div(got, want, reduction="batchmean", log_target=True)))


def _tokens(run: Run) -> list[int]:
    """Return the tokens to compare on: the end of a held-out row, where the adapter matters most, or a fixed text."""
    heldout, lines = run.folder / "heldout.jsonl", []
    if heldout.is_file():
        with heldout.open(encoding="utf-8") as file:
            lines = list(islice(file, 1))
    encoder = Encoder(run.tokenizer(), run.settings["max_length"])
    candidates = (encoder.encode(line).samples for line in [*lines, json.dumps({"text": _TEXT})])
    samples = next(filter(None, candidates))
    return samples[0][0].ids[-_TOKENS:]


def _from_disk(folder: Path, scratch: str) -> Any:
    """Return the model in `folder`, in fp32. Each layer reads its weights when it runs, and then frees them."""
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32).eval()
    files, is_tied = Weights(folder), getattr(model.config, "tie_word_embeddings", False)
    stored = {name: files.find(EMBEDDING if name == HEAD and is_tied else name) for name in model.state_dict()}
    if not all(key or files.experts(name) for name, key in stored.items()):
        return _offloaded(folder, model, scratch)

    def fill(slots: list[tuple[Any, str, Any]], is_needed: bool, *_: Any) -> None:
        """Read these weights from the disk if `is_needed`, and otherwise free them."""
        for owner, name, key in slots:
            read = files.stacked if files.experts(key) else files.__getitem__
            weight = read(key).float() if is_needed else getattr(owner, name).to("meta")
            setattr(owner, name, torch.nn.Parameter(weight, requires_grad=False))

    layers, units = set(recompute.layers(model)), dict[Any, list[Any]]()
    for key, _ in model.named_parameters(remove_duplicate=False):
        *path, name = key.split(".")
        owners = [model.get_submodule(".".join(path[: depth + 1])) for depth in range(len(path))]
        unit = next((owner for owner in owners if owner in layers), owners[-1])
        units.setdefault(unit, []).append((owners[-1], name, stored[key] or key))
    for unit, slots in units.items():
        unit.register_forward_pre_hook(functools.partial(fill, slots, True))
        unit.register_forward_hook(functools.partial(fill, slots, False))
    return model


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
    saved = {key: weight.float() for key, weight in adapters.weights(str(folder), model).items() if ".lora_" in key}
    named = {}
    for key, weight in saved.items():  # in a model, the adapter's name is part of each key
        suffix = ".weight" if key.endswith(".weight") else ""
        named[f"{key.removesuffix(suffix)}.default{suffix}"] = weight
    adapted.load_state_dict(named, strict=False, assign=True)
    return adapted
