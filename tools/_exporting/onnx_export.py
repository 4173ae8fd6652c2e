"""What `export_onnx.py` does: check that the model fits, export it, compare the two, and call atc."""

import gc
import math
import re
import shutil
import subprocess
from argparse import Namespace
from pathlib import Path

import torch

from ascend_recipes.base import chips, host
from ascend_recipes.base.commands import missing_extra, tool
from ascend_recipes.base.console import UserError, say, size
from ascend_recipes.base.fetching import model_files
from ascend_recipes.data.files.sources import RUN_MARKER
from ascend_recipes.devices import precisions
from ascend_recipes.fast import fast_path
from ascend_recipes.fast.families import DENSE_TEXT_MODELS
from ascend_recipes.memory.fitting import GIB
from ascend_recipes.models import loading, preparing, run_models
from ascend_recipes.runs.folder.checkpoint import MARKER
from ascend_recipes.runs.results import finished_run, opening, result_folder
from ascend_recipes.runs.serving import answer_files

from _exporting import parity, updates
from _exporting.tuned import TunedWeights

_TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2}
_SERVE = f"Serve it with vllm-ascend instead: {tool('merge')} writes a serve.sh, which spreads it over several cards."


def export(options: Namespace) -> None:
    """Write `model.onnx` and `atc.sh`, check the graph in onnxruntime, and compile it if atc is installed."""
    out, source = options.out.expanduser().resolve(), Path(options.run).expanduser()
    result_folder.require_empty(out)
    if missing := missing_extra("onnx", "onnx", "onnxruntime"):
        raise UserError(f"The export {missing}")
    from _exporting import atc_script, onnx_graph

    is_model = (source / "config.json").is_file() and not (source / RUN_MARKER).exists()
    run = opening.open_run(options) if source.is_dir() and not is_model else None
    is_merged = (source / finished_run.MERGED_SUMMARY).is_file()
    if result := opening.open_result(options.run, options) if is_merged else run:
        result.refuse_pictures("the ONNX graph")
    adapter = run if run and run.is_adapter else None
    name = str(run.weights) if run else options.run
    folder = adapter.base_folder(False) if adapter else model_files.fetch(name, False, options.hub)
    is_checkpoint = (source / MARKER).exists()  # which has no tokenizer of its own
    tokenizer = run.tokenizer() if run else model_files.load_tokenizer(str(source.parent if is_checkpoint else folder))
    yarn_factor = run.yarn_factor if run else None
    weightless = preparing.without_weights(
        str(folder), adapter.base_tokenizer() if adapter else tokenizer, 1, yarn_factor
    )
    config, dtype = weightless.config, precisions.DTYPES[options.dtype]
    max_length = min(options.max_length, getattr(config, "max_position_embeddings", options.max_length))
    if config.model_type not in DENSE_TEXT_MODELS or not fast_path.predict_fast_path(config, max_length).packing:
        raise UserError(f"The export covers dense {', '.join(DENSE_TEXT_MODELS)} models with full attention. {_SERVE}")
    chip = _chip(options.chip, run)
    cache = len(onnx_graph.cache_names(config)) * math.prod(onnx_graph.cache_shape(config, 1, max_length))
    count = sum(weight.numel() for _, weight in weightless.named_parameters(remove_duplicate=False))
    _check_room(chip, 2 * count + 4 * cache, count * dtype.itemsize)

    with result_folder.draft(out, int(1.2 * count * dtype.itemsize)) as draft:
        if dtype == torch.float16 and result:
            _require_the_update_in_fp16(result, draft)
        folder = adapter.base_folder() if adapter else model_files.fetch(name, hub=options.hub)
        model = loading.from_folder(folder, dtype)
        preparing.apply_yarn(model, yarn_factor)
        ids = onnx_graph.probe(config)
        model = run_models.with_adapter(model, adapter.weights) if adapter else model
        with torch.no_grad():
            want = model(ids, use_cache=False).logits
        say("Exporting.")
        onnx_graph.export(updates.merge_in_memory(model) if adapter else model, draft / "model.onnx")
        del model
        gc.collect()
        gaps = onnx_graph.gaps(draft / "model.onnx", config, ids, want)
        found = " and ".join(f"{gap:.1e} in {stage}" for stage, gap in gaps.items())
        if max(gaps.values()) > _TOLERANCE[options.dtype]:
            raise UserError(f"onnxruntime's logits differ from PyTorch's by {found}, so nothing was kept. Use fp32.")
        print(f"onnxruntime agrees with PyTorch: the logits' relative gap is {found}.", flush=True)
        atc_script.write(draft, chip, config, max_length, options.dtype)
        if run or is_merged:
            answer_files.write(draft, (run or opening.open_result(options.run, options)).answer_set)
    say(f"The graph is {out / 'model.onnx'}, in opset {onnx_graph.OPSET}.")
    _compile(out)


def _require_the_update_in_fp16(run: finished_run.FinishedRun, scratch: Path) -> None:
    """Refuse a run whose update is lost when its weights are rounded to fp16."""
    weights = TunedWeights(run)
    if run.is_adapter or weights.dtype.itemsize > 2:
        found = parity.Reference(run, weights, scratch, is_rounded=True).compare_with_rounded(torch.Tensor.half)
        if found.loses_the_update():
            raise found.refusal("fp16", "Use --dtype fp32.")


def _chip(given: str | None, run: finished_run.FinishedRun | None) -> str:
    """Return the chip to compile for: the given one, or else the run's, or else Ascend910B2."""
    if given is None:
        trained_on = run.summary.get("device_name") if run else None
        chip = trained_on if trained_on in chips.ASCEND else "Ascend910B2"
        say(f"atc.sh will compile for {chip}. --chip names another.")
        return chip
    try:
        return chips.named(given).name
    except UserError:
        if not re.fullmatch(r"Ascend[0-9][\w-]*", given, re.ASCII):
            raise
        say(f"The memory of {given} is not known, so nothing checks that the model fits it.")
        return given


def _check_room(chip: str, on_the_chip: int, in_the_file: int) -> None:
    """Warn if the model can't fit the chip, and refuse an export that can't fit the host. Sizes are in bytes."""
    if chip in chips.ASCEND and on_the_chip > (free := (chips.ASCEND[chip].gib - 4) * GIB):
        say(
            f"Warning: this model can't fit one {chip} as one graph. In 16 bits, its weights and cache take "
            f"{size(on_the_chip)}, and about {size(free)} are free. {_SERVE}"
        )
    if 2 * in_the_file > host.host_memory():
        raise UserError(
            f"The export needs about {size(2 * in_the_file)} of host memory, and there are "
            f"{size(host.host_memory())}. Use --dtype fp16, or a larger machine."
        )


def _compile(out: Path) -> None:
    """Run `atc.sh` or, if atc is not installed, say how to run it elsewhere."""
    if not shutil.which("atc"):
        return say(f"atc is not installed here, or CANN is not sourced. Where it is, run {out / 'atc.sh'}.")
    say("Running atc.sh, which may take many minutes.")
    if subprocess.run(["bash", out / "atc.sh"], check=False).returncode:
        raise UserError(
            f"atc failed; its own message is above. model.onnx is whole, so mend the cause and run {out / 'atc.sh'}. "
            f"{tool('doctor', '--log FILE')} explains the known errors."
        )
    return say(f"The compiled model is in {out}.")
