"""Open the run, checkpoint or merged folder that a user names, or say why it can not be used."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from ascend_recipes.base.commands import quoted, tool
from ascend_recipes.base.console import UserError, first_line, say, some
from ascend_recipes.base.fetching import model_files
from ascend_recipes.data.files.sources import RUN_MARKER
from ascend_recipes.data.kinds.pictures import PICTURES
from ascend_recipes.data.pictures import formats
from ascend_recipes.data.pictures.formats import PictureFormat
from ascend_recipes.runs.folder import checkpoint, outputs
from ascend_recipes.runs.results.finished_run import MERGED_SUMMARY, FinishedRun, refuse_named_kernels

_GIVE = "Give the --output_dir of a finished run, or one of its checkpoint-N folders."


def open_run(options: Namespace) -> FinishedRun:
    """Return the run that the RUN argument names. Refuse one that is unfinished, damaged or no run at all."""
    return _open_run(options.run, options.model, options.hub)


def open_result(name: str, options: Namespace, moved_base: bool = True, or_any_model: bool = False) -> FinishedRun:
    """Return the run, checkpoint or merged folder of that name. With `moved_base`, --model says where its base is."""
    folder, model = Path(name).expanduser().resolve(), options.model if moved_base else None
    refuse_named_kernels(folder)
    if (folder / MERGED_SUMMARY).is_file():
        summary, base = read_summary(folder / MERGED_SUMMARY)
        return FinishedRun(folder, folder, summary, model or base, bool(model), options.hub)
    is_of_a_run = _is_checkpoint(folder) or any((folder / file).exists() for file in (RUN_MARKER, "summary.json"))
    if or_any_model and (folder / "config.json").is_file() and not is_of_a_run:
        say(f"{folder} does not tell how it was trained. If that was with --system or --tools, give them again.")
        return FinishedRun(
            folder, folder, {"settings": _settings_of_any_model(folder)}, str(folder), False, options.hub
        )
    return _open_run(name, model, options.hub)


def _settings_of_any_model(folder: Path) -> dict[str, Any]:
    if not formats.is_only_with_a_tower(folder):
        return {}
    return {"reads": PICTURES.name, **formats.as_settings(PictureFormat.of_a_model(folder, formats.USUAL_TOKENS))}


def _open_run(name: str, model: str | None, hub: str | None) -> FinishedRun:
    weights = Path(name).expanduser().resolve()
    if not weights.is_dir():
        raise UserError(f"{name} is not a folder. {_GIVE}")
    refuse_named_kernels(weights)
    folder = weights if (weights / RUN_MARKER).exists() or not _is_checkpoint(weights) else weights.parent
    described_in = folder / "summary.json"
    if weights != folder and not described_in.is_file():
        described_in = folder / outputs.UNDER_WAY
    if not described_in.is_file():
        if (folder / RUN_MARKER).exists():
            whole = checkpoint.whole_in(folder) if (folder / outputs.UNDER_WAY).is_file() else []
            meanwhile = f" Meanwhile, give one of its checkpoints: {some(map(str, whole))}." if whole else ""
            raise UserError(
                f"The run in {folder} is unfinished. Wait for it or, if it was interrupted, give its training command "
                f"again, which resumes.{meanwhile}"
            )
        if (folder / "config.json").is_file():
            raise UserError(f"{folder} is a model, and no run. If it was merged from one, give that. {_GIVE}")
        inside = sorted(str(path.parent) for path in folder.glob("*/summary.json"))
        raise UserError(f"{folder} is no run: it has no summary.json. {f'Try {inside[0]}.' if inside else _GIVE}")
    if weights != folder and not (weights / checkpoint.MARKER).is_file():
        raise UserError(f"{weights} is only half written. {_GIVE}")
    summary, base = read_summary(described_in)
    run = FinishedRun(folder, weights, summary, model or base, bool(model), hub)
    if not any(weights.glob("adapter_model.safetensors" if run.is_adapter else "model*.safetensors")):
        raise UserError(f"{weights} lacks the trained weights or their config. Copy the whole folder again.")
    if model and _is_another_result(Path(model).expanduser(), run):
        raise UserError(
            f"--model says where this run's base model is, and {model} is the result of a run. To compare the two: "
            f"{tool('evaluate', quoted(name), '--against', quoted(model))}"
        )
    return run


def read_summary(path: Path) -> tuple[dict[str, Any], str]:
    """Return a summary, and the name of its base model."""
    folder = path.parent
    try:
        summary = json.loads(path.read_bytes())
        if summary["format_version"] > outputs.FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer Ascend Recipes. Upgrade.")
        return summary, summary.get("base_model", {}).get("name") or _base_of_an_older_run(folder, summary)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder} is no run, or its summary is damaged ({first_line(error)}). {_GIVE}") from None


def _is_another_result(folder: Path, run: FinishedRun) -> bool:
    """Whether a folder holds an adapter, or a run's whole model other than the one that `run` was trained on."""
    if (folder / "adapter_config.json").is_file():
        return True
    is_a_result = (folder / RUN_MARKER).is_file() or _is_checkpoint(folder)
    return is_a_result and run.base_weights not in ("", model_files.sample_of_weights(folder))


def _is_checkpoint(folder: Path) -> bool:
    return folder.name.startswith("checkpoint-") and (folder.parent / RUN_MARKER).exists()


def _base_of_an_older_run(folder: Path, summary: dict[str, Any]) -> str:
    """Return the base model's name for a run whose summary has no `base_model`."""
    config = folder / "adapter_config.json"
    if config.is_file():
        return json.loads(config.read_bytes())["base_model_name_or_path"]
    return summary["settings"]["model"]
