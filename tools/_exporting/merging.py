"""What `merge.py` does: add the adapter a tensor at a time, and carry the base's other files over."""

import json
import shlex
import shutil
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from ascend_recipes.base.console import UserError, say
from ascend_recipes.base.fetching import yarn
from ascend_recipes.base.fetching.model_files import read_json
from ascend_recipes.base.progress_bar import ProgressBar
from ascend_recipes.data.samples import row_files
from ascend_recipes.data.samples.vocabulary import stop_ids
from ascend_recipes.devices import precisions
from ascend_recipes.runs.results import finished_run, opening, result_folder
from ascend_recipes.runs.results.finished_run import FinishedRun
from ascend_recipes.runs.serving import answer_files, limits, script, stock_files
from common.tokenization.encoder import Tokenization

from _exporting import added_tokens, parity, weight_files
from _exporting.tuned import TunedWeights

# Copied, never saved anew: transformers 5 would write them in a form that version 4, and so many servers, misread.
_CARRIED = """config.json generation_config.json tokenizer* vocab.* merges.txt special_tokens_map.json added_tokens.json
    chat_template.* *processor_config.json LICENSE* NOTICE*"""


def merge(options: Namespace) -> None:
    """Write the run's result as a standalone model, check it, and add `serve.sh`."""
    run, out = opening.open_run(options), options.out.expanduser().resolve()
    result_folder.require_empty(out)
    weights = TunedWeights(run, precisions.DTYPES.get(options.dtype))

    with result_folder.draft(out, _bytes_of(weights)) as draft:
        _write_and_check(run, weights, draft)
        add_the_files_for_serving(run, weights, draft, out.name)
    if options.dtype == "auto" and weights.rounds_to == torch.float32:
        say(f"serve.sh computes in 16 bits, which lose this update. In vLLM, use {run.folder / 'serve.sh'} instead.")
    say(f"The model is in {out}. To serve it: bash {shlex.quote(str(out / 'serve.sh'))}")


def add_the_files_for_serving(
    run: FinishedRun, weights: TunedWeights, folder: Path, name: str, w8a8_bytes: int | None = None
) -> None:
    """Write `serve.sh`, the run's prompt, and what our tools need to know of the run."""
    chat_format, chip = Tokenization(run.tokenizer()), run.summary.get("device_name", "")
    stock_files.carry_the_run(folder, chat_format, run.chat_settings)
    answer_files.write(folder, run.answer_set)
    served = script.ServedModel(name, chat_format, run.chat_settings, weights.count, chip, run.yarn_factor, w8a8_bytes)
    # An 8-bit model's scales suit bf16, and its update is rounded further already.
    script.write_for_a_model(folder, served, is_bf16=weights.dtype == torch.bfloat16 or bool(w8a8_bytes))
    for architecture in read_json(folder / "config.json").get("architectures") or ():
        if warning := limits.warning_about(architecture):
            say(warning)
    if tools := run.chat_settings.tools:
        (folder / "tools.json").write_text(json.dumps(tools, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    stock_files.write(folder / finished_run.MERGED_SUMMARY, run.summary_once_merged())
    if (questions := row_files.read_questions(run.folder)) is not None:
        row_files.write_questions(folder, questions)


def _bytes_of(weights: TunedWeights) -> int:
    return weights.count * weights.dtype.itemsize + 2**25


def _write_and_check(run: FinishedRun, weights: TunedWeights, out: Path) -> None:
    """Write the model and compare it with the run. Unless --dtype was given, widen it until the update is kept."""
    is_named, reference = bool(weights.rounds_to), None
    while True:
        carry_over(run, weights, out)
        names = ProgressBar(weights.names, "Merging", unit="tensor")
        weight_files.write(out, ((name, weights[name]) for name in names))
        say("Checking the result.")
        reference = reference or parity.Reference(run, weights, out.parent, is_rounded=is_named)
        found, source = reference.compare_with_folder(out), "base plus adapter" if run.is_adapter else "the run's model"
        if found.is_wrong:
            raise UserError(
                f"The merged model differs from {source} (divergence {found.gap:.2g}), so nothing was kept. Try "
                "--dtype fp32, or serve the run's folder as it is."
            )
        if not found.loses_the_update():
            print(f"The merge is sound: it differs from {source} by no more than rounding.")
            print(found.in_figures(), flush=True)
            return
        name = precisions.NAMES[weights.dtype]
        if name == "fp32":
            raise found.refusal(name, "Serve the adapter unmerged.")
        if is_named:
            raise found.refusal(name, "Leave out --dtype, and the merge takes as many digits as it needs.")
        weights.rounds_to = torch.float16 if name == "bf16" and _fits_fp16(weights) else torch.float32
        wider = precisions.NAMES[weights.dtype]
        say(f"Rounding to {name} loses much of this small update, so it is merged again in {wider}.")
        if weights.dtype == torch.float32:
            say("Its serve.sh computes in fp16, which would lose it again. With vLLM, serve the run's own folder.")
        for path in out.iterdir():
            path.unlink()
        result_folder.require_room(out, _bytes_of(weights))


def _fits_fp16(weights: TunedWeights) -> bool:
    """Whether no weight of the base is too large for fp16. An update that rounding can lose changes nothing in that."""
    files = weights.files
    return all(files[name].abs().max() < torch.finfo(torch.float16).max for name in files.dtypes)


def carry_over(run: FinishedRun, weights: TunedWeights, out: Path) -> None:
    """Copy the base's config and tokenizer files into `out`, and update the settings that tuning changed."""
    base = weights.base
    for path in (path for pattern in _CARRIED.split() for path in base.glob(pattern) if path.is_file()):
        shutil.copyfile(path, out / path.name)
    if not (run.is_adapter or weights.regains_its_tower):
        trained_type = read_json(run.weights / "config.json")["model_type"]
        if trained_type != read_json(base / "config.json")["model_type"]:  # only the text model was trained and saved
            shutil.copyfile(run.weights / "config.json", out / "config.json")
    config, generation = read_json(out / "config.json"), out / "generation_config.json"
    added_tokens.write(run, out)
    _change(out / "config.json", _config_changes(config, weights.rounds_to, weights))
    _drop_the_makers_code(out / "config.json")
    if run.yarn_factor and not run.has_lost_its_base:  # its own config has that already
        _change(out / "config.json", _yarn_changes(read_json(out / "config.json"), base, run.yarn_factor))
    listed = read_json(generation if generation.exists() else out / "config.json").get("eos_token_id")
    if not isinstance(listed, list):
        listed = [] if listed is None else [listed]
    unlisted = sorted(set(stop_ids(run.tokenizer())) - set(listed))
    _change(generation, {"eos_token_id": [*unlisted, *listed]} if unlisted else {})
    stock_files.add_the_keys_of_transformers_4(out)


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
    config = read_json(path)
    if config.pop("auto_map", None):
        stock_files.write(path, config)
        say(f"In {path.name}: auto_map is removed, since the model needs no code of its own.")


def _yarn_changes(config: dict[str, Any], base: Path, factor: float) -> dict[str, Any]:
    """Return the entries of `config.json` to set for YaRN, under the names that the file's own version uses."""
    if text := config.get("text_config"):
        return {"text_config": text | _yarn_changes(text, base, factor)}
    rope, length = yarn.settings(AutoConfig.from_pretrained(base, trust_remote_code=False), factor)
    name = "rope_parameters" if "rope_parameters" in config else "rope_scaling"
    return {name: (config.get(name) or {}) | rope, "max_position_embeddings": length}


def _change(path: Path, changes: dict[str, Any]) -> None:
    """Update a JSON file, and say what changed. If nothing would change, the file is not written."""
    old = read_json(path)
    if changes := {key: value for key, value in changes.items() if old.get(key) != value}:
        stock_files.write(path, old | changes)
        told = (f"{k} is updated" if isinstance(v, dict) else f"{k} is now {json.dumps(v)}" for k, v in changes.items())
        say(f"In {path.name}: {', '.join(told)}.")
