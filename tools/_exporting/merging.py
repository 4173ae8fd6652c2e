"""What `merge.py` does: add the adapter a tensor at a time, and carry the base's other files over."""

import json
import shlex
import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoConfig

from common.base.console import say
from common.devices import hardware
from common.fetching import yarn
from common.serving import limits, script
from common.tokenized.tokens import stop_ids

from _exporting import added_tokens, parity, weight_files
from _exporting.tuned import TunedWeights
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
    weights = TunedWeights(run, dtype)

    with result_folder.draft(out, weights.count * weights.dtype.itemsize + 2**25) as draft:
        _carry_over(run, weights, draft, dtype)
        names = tqdm(weights.names, "Merging", unit="tensor", disable=None)
        weight_files.write(draft, ((name, weights[name]) for name in names))
        parity.check(run, weights.base, draft, getattr(weights.update, "logits", None))
        chip = run.summary.get("device_name", "")
        served = script.Served(out.name, run.tokenizer(), run.chat_settings, weights.count, chip, run.yarn_factor)
        script.write_for_a_model(draft, served, is_bf16=weights.dtype == torch.bfloat16)
        tuning = json.dumps(run.summary_once_merged(), indent=2, ensure_ascii=False)
        (draft / finished_run.MERGED_SUMMARY).write_text(tuning + "\n", encoding="utf-8")
    for architecture in _read(out / "config.json").get("architectures") or ():
        if warning := limits.warning_about(architecture):
            say(warning)
    say(f"The model is in {out}. To serve it: bash {shlex.quote(str(out / 'serve.sh'))}")


def _carry_over(run: Run, weights: TunedWeights, out: Path, dtype: torch.dtype | None) -> None:
    """Copy the base's config and tokenizer files into `out`, and update the settings that tuning changed."""
    base = weights.base
    for path in (path for pattern in _CARRIED.split() for path in base.glob(pattern) if path.is_file()):
        shutil.copyfile(path, out / path.name)
    if not run.is_adapter:
        trained_type = _read(run.weights / "config.json")["model_type"]
        if trained_type != _read(base / "config.json")["model_type"]:  # only the text model was trained and saved
            shutil.copyfile(run.weights / "config.json", out / "config.json")
    config, generation = _read(out / "config.json"), out / "generation_config.json"
    added_tokens.write(run, out)
    _change(out / "config.json", _config_changes(config, dtype, weights))
    _drop_the_makers_code(out / "config.json")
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


def _config_changes(config: dict[str, Any], dtype: torch.dtype | None, weights: TunedWeights) -> dict[str, Any]:
    """Return the entries of `config.json` to set for a new dtype, an untied head or a larger vocabulary."""
    changes: dict[str, Any] = {"tie_word_embeddings": False} if weights.unties else {}
    if dtype:
        changes |= {key: str(dtype).removeprefix("torch.") for key in ("torch_dtype", "dtype") if key in config}
    if weights.rows and "vocab_size" in config:
        changes["vocab_size"] = weights.rows
    if text := config.get("text_config"):  # beside a vision tower
        changes["text_config"] = text | _config_changes(text, dtype, weights)
    return changes


def _drop_the_makers_code(path: Path) -> None:
    """Remove the config's pointer to Python files. We never fetch those, and a server that trusts code would fail."""
    config = _read(path)
    if config.pop("auto_map", None):
        path.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        say(f"In {path.name}: auto_map is removed, since the model needs no code of its own.")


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
