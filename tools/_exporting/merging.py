"""What `merge.py` does: add the adapter a tensor at a time, and carry the base's other files over."""

import json
import shlex
import shutil
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoConfig

from common.base.commands import tool
from common.base.console import UserError, say
from common.devices import hardware
from common.fetching import model_files, yarn
from common.tokenized.tokens import stop_ids
from common.training import models

from _exporting import parity, serving, weight_files
from _exporting.weight_files import EMBEDDING, HEAD, Adapter, Weights
from _shared import finished_run, result_folder
from _shared.finished_run import Run

# Copied, never saved anew: transformers 5 would write them in a form that version 4, and so many servers, misread.
_CARRIED = """config.json generation_config.json tokenizer* vocab.* merges.txt special_tokens_map.json added_tokens.json
    chat_template.* *processor_config.json LICENSE* NOTICE*"""


def merge(options: Namespace) -> None:
    """Write the run's result as a standalone model, check it, and add `serve.sh`."""
    run, out = finished_run.open_run(options), options.out.expanduser().resolve()
    result_folder.require_empty(out)
    dtype = None if options.dtype == "auto" else hardware.Device("cpu", "", options.dtype).dtype
    models.without_weights(str(run.base_folder(weights=False)), run.tokenizer(), 1)  # refuses a quantised base
    base = run.base_folder(weights=run.is_adapter)
    weights = Weights(base if run.is_adapter else Path(model_files.fetch(str(run.weights))))
    adapter = Adapter(run.weights, weights) if run.is_adapter else None
    if run.settings.get("quantize", "none") != "none":
        say(
            f"The adapter was trained on {run.settings['quantize']} weights, and goes into the original ones, since "
            f"rounding again would lose it. Once it is served, {tool('evaluate', 'RUN --endpoint URL')} compares "
            "the two."
        )

    count = sum(weights.sizes.values())
    with result_folder.draft(out, (count * dtype.itemsize if dtype else weights.bytes) + 2**25) as draft:
        unties = adapter is not None and bool({HEAD, EMBEDDING, weights.find(EMBEDDING)} & set(adapter.targets))
        _carry_over(run, base, draft, dtype, unties)
        weight_files.write(draft, _merged(weights, adapter, dtype, unties))
        parity.check(run, base, draft)
        serving.write(draft, out.name, run, count)
        tuning = json.dumps(run.summary_once_merged(), indent=2, ensure_ascii=False)
        (draft / finished_run.MERGED_SUMMARY).write_text(tuning + "\n", encoding="utf-8")
    say(f"The model is in {out}. To serve it: bash {shlex.quote(str(out / 'serve.sh'))}")


def _merged(
    weights: Weights, adapter: Adapter | None, dtype: torch.dtype | None, unties: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each weight's name and tensor, with the adapter added, in `dtype` if one is given.

    An adapted head or embedding can no longer share its weight with the other, so `unties` gives the head its own.
    """
    sources = {name: name for name in weights.sizes}
    if unties and not weights.find(HEAD) and (embedding := weights.find(EMBEDDING)):
        sources[HEAD] = embedding
    targets = {weights.find(target) or target: target for target in (adapter.targets if adapter else ())}
    if missing := targets.keys() - sources.keys():
        raise UserError(f"The base model has no {min(missing)}, which the adapter changes. Give its own as --model.")
    for name, source in tqdm(sources.items(), "Merging", unit="tensor", disable=None):
        weight = weights[source]
        wanted = dtype if dtype and weight.is_floating_point() else weight.dtype
        if adapter and name in targets:
            weight = adapter.merged(targets[name], weight)
        yield name, weight.to(wanted)


def _carry_over(run: Run, base: Path, out: Path, dtype: torch.dtype | None, unties: bool) -> None:
    """Copy the base's config and tokenizer files into `out`, and update the settings that tuning changed."""
    for path in (path for pattern in _CARRIED.split() for path in base.glob(pattern) if path.is_file()):
        shutil.copyfile(path, out / path.name)
    if not run.is_adapter:
        trained_type = _read(run.weights / "config.json")["model_type"]
        if trained_type != _read(base / "config.json")["model_type"]:  # only the text model was trained and saved
            shutil.copyfile(run.weights / "config.json", out / "config.json")
    config, generation = _read(out / "config.json"), out / "generation_config.json"
    _change(out / "config.json", _config_changes(config, dtype, unties))
    if run.yarn_factor:
        _change(out / "config.json", _yarn_changes(_read(out / "config.json"), base, run.yarn_factor))
    listed = _read(generation if generation.exists() else out / "config.json").get("eos_token_id")
    if not isinstance(listed, list):
        listed = [] if listed is None else [listed]
    unlisted = sorted(set(stop_ids(run.tokenizer())) - set(listed))
    _change(generation, {"eos_token_id": [*unlisted, *listed]} if unlisted else {})
    if "rope_parameters" in config and "rope_theta" not in config:
        say(
            "Warning: the base's config.json was written by transformers 5. A server on version 4 misreads it, and "
            "answers worse without any error. Serve with version 5, or copy in the maker's config and tokenizer files."
        )


def _config_changes(config: dict[str, Any], dtype: torch.dtype | None, unties: bool) -> dict[str, Any]:
    """Return the entries of `config.json` to set for a new dtype or an untied head."""
    changes: dict[str, Any] = {"tie_word_embeddings": False} if unties else {}
    if dtype:
        changes |= {key: str(dtype).removeprefix("torch.") for key in ("torch_dtype", "dtype") if key in config}
    if text := config.get("text_config"):  # beside a vision tower
        changes["text_config"] = text | _config_changes(text, dtype, unties)
    return changes


def _yarn_changes(config: dict[str, Any], base: Path, factor: float) -> dict[str, Any]:
    """Return the entries of `config.json` to set for YaRN, under the names that the file's own version uses."""
    if text := config.get("text_config"):
        return {"text_config": text | _yarn_changes(text, base, factor)}
    rope, length = yarn.settings(AutoConfig.from_pretrained(base, trust_remote_code=False), factor)
    name = "rope_parameters" if "rope_parameters" in config else "rope_scaling"
    return {name: (config.get(name) or {}) | rope, "max_position_embeddings": length}


def _read(path: Path) -> dict[str, Any]:
    """Return the contents of a JSON file, or {} if it is missing."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def _change(path: Path, changes: dict[str, Any]) -> None:
    """Update a JSON file, and say what changed. If nothing would change, the file is not written."""
    old = _read(path)
    if changes := {key: value for key, value in changes.items() if old.get(key) != value}:
        path.write_text(json.dumps(old | changes, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        told = (f"{k} is updated" if isinstance(v, dict) else f"{k} is now {json.dumps(v)}" for k, v in changes.items())
        say(f"In {path.name}: {', '.join(told)}.")
