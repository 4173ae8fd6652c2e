"""A run's output folder: it is ours, nobody else trains in it, and its files are whole."""

import errno
import fcntl
import json
import os
import re
import shutil
import zipfile
from pathlib import Path
from typing import IO

from ascend_recipes.base.console import UserError, say
from ascend_recipes.data.files.sources import RUN_MARKER

ELSEWHERE = "Choose another --output_dir"
_WRITTEN = [  # what a run may write into its folder, beside the marker
    *("summary.json", "summary.tmp", "plan.json", "metrics.jsonl", "heldout.jsonl", "rejected.jsonl", "loss.png"),
    *("heldout_origins.jsonl", "trained_questions.npy", "checkpoint-*", "runs", "training_args.bin"),
    *("choices.json", "choices.tmp", "rewards.png", "serve.sh", "serving_template.jinja", "rollouts.jsonl"),
    *("rollout_adapters", "rollout_server", "training_examples.jsonl", ".resuming", "under_way.*"),
    *("answer_labels.json", "answer_labels.gbnf", "answer_schema.json", "heldout_pictures", "*processor_config.json"),
    *("README.md", "adapter_*", "config.json", "generation_config.json", "model*.safetensors*", "model-*-of-*"),
    *("tokenizer*", "chat_template.jinja", "chat_template.json", "additional_chat_templates"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "spiece.model"),
    *("pytorch_model.bin", "global_step*", "latest", "zero_to_fp32.py"),  # DeepSpeed's, if ZeRO-3 gathers no weights
]
_OUR_MARKER = re.compile(rb'(\s*\{\s*"format_version":\s*\d+\s*\}\s*)+')  # runs that began together each wrote one


def claim(folder: Path, inputs: list[Path], format_version: int) -> IO[str]:
    """Mark the folder as a run's, and lock it. Refuse it if the run would write over `inputs` or the user's files.

    The lock lasts while the returned file is open, and never outlives the process.
    """
    if re.search("[\ud800-\udfff]", str(folder)):  # which is how Python holds such bytes
        raise UserError(
            f"The name {folder} has bytes that are not UTF-8, and the tokenizer and TensorBoard can't save there. "
            f"{ELSEWHERE}, or rename it."
        )
    ours = _is_ours(folder)
    written = [path.resolve() for pattern in _WRITTEN for path in folder.glob(pattern)]
    at_risk = [path for path in inputs if path in (folder.resolve(), *written)]
    if not ours:  # then those files are the user's own
        at_risk += written
    if at_risk:
        raise UserError(f"The run would write into or over {at_risk[0]}. {ELSEWHERE}.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        marker = (folder / RUN_MARKER).open("a", encoding="utf-8")
        if not ours:
            print(json.dumps({"format_version": format_version}), file=marker, flush=True)
    except OSError as error:
        raise UserError(f"{folder} can't be written to: {error.strerror}. {ELSEWHERE}.") from None
    try:
        fcntl.lockf(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise UserError(f"Another run is training in {folder}. {ELSEWHERE}, or end that run.") from None
        say(f"The file system of {folder} has no locks, so take care that no second run uses it.")
    return marker


def _is_ours(folder: Path) -> bool:
    """Whether a run has marked the folder. Refuse one in which the marker's name is taken by another file."""
    path = folder / RUN_MARKER
    if not os.path.lexists(path):
        return False
    try:
        content = path.read_bytes() if path.is_file() and path.stat().st_size < 1000 else None
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}. {ELSEWHERE}.") from None
    if content == b"":  # a kill or a full disk came before its line, so only a checkpoint can tell
        return any(folder.glob("checkpoint-*/complete.json"))
    if content is None or not _OUR_MARKER.fullmatch(content):
        raise UserError(f"The run would write into or over {path}, which is not one of ours. {ELSEWHERE}.")
    return True


def require_written(folder: Path) -> None:
    """Raise the error of a full disk if one of torch's files is cut short, and remove the folder to make room.

    torch 2.9 itself raises none if the disk fills in a file's last kilobytes.
    """
    for path in [*folder.rglob("*.pt"), *folder.rglob("*.pth")]:
        with path.open("rb") as file:
            is_cut = not path.stat().st_size or (file.read(2) == b"PK" and not zipfile.is_zipfile(file))
        if is_cut:
            shutil.rmtree(folder, ignore_errors=True)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))


def sizes(folder: Path) -> dict[str, int]:
    return {str(path.relative_to(folder)): path.stat().st_size for path in sorted(folder.rglob("*")) if path.is_file()}


def write_last(path: Path, text: str, after: list[Path]) -> None:
    """Write a file that appears whole or not at all, and only once `after` is on the disk, even across a power cut.

    A byte of a file name that is not UTF-8 is written as an escape, which JSON reads back as the same name.
    """
    draft = path.with_suffix(".tmp")
    draft.write_text(text, encoding="utf-8", errors="backslashreplace")
    for written in (*after, draft):
        flush(written)
    draft.replace(path)
    flush(path.parent)


def flush(path: Path) -> None:
    """Wait until this one file or folder is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems can't flush a folder
            raise
    finally:
        os.close(descriptor)
