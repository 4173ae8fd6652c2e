"""Checking that all ranks run the same job. Each machine has its own copy of the data, the model and the command."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ascend_recipes.base.console import UserError, some
from ascend_recipes.base.fetching import model_files
from ascend_recipes.base.ranks import this_machine
from ascend_recipes.runs.folder.checkpoint import checksum_of
from ascend_recipes.runs.folder.peers import Peers

# Flags that name files, whose contents are compared instead, and flags that have no effect on the result.
_MAY_DIFFER = """model hub data eval_data columns encoding adapter reward deepspeed output_dir resume_from_checkpoint
    rollout_endpoint micro_batch_tokens recompute ignore_plan peak_tflops dtype local_rank ddp_timeout report_to
    logging_dir disable_tqdm log_level log_level_replica log_on_each_node dataloader_num_workers dataloader_pin_memory
    dataloader_prefetch_factor dataloader_persistent_workers dataloader_multiprocessing_context run_name"""
_KNOWN_BY_CONTENT = ("model", "model weights", "model shards", "adapter")  # of the identity
_LONGEST_SHOWN = 20  # characters of a value; a longer one is compared by its hash
_HASHED = "#"


def require_same(peers: Peers, job: Mapping[str, Any] | None) -> None:
    """Stop every rank unless each describes its job as the first does. All must call this.

    A rank other than the first may give None, and is then not compared.
    """
    if peers.world_size == 1:
        return
    own = {name: _shortened(value) for name, value in sorted((job or {}).items())}
    first_machine, first = peers.from_the_first(lambda: [this_machine(), own])
    differs = own != first and job is not None
    if not peers.total(int(differs)):
        return
    other = next(rank for rank in range(peers.world_size) if peers.total(int(differs and rank == peers.rank)))
    their_machine, theirs = peers.from_rank(other, lambda: [this_machine(), own])
    names = [name for name in first | theirs if first.get(name) != theirs.get(name)]
    differences = [_difference(name, theirs.get(name), first.get(name)) for name in names]
    raise UserError(
        f"Rank {other}, on {their_machine}, differs from rank 0, on {first_machine}, in: {some(differences, 10)}. "
        "Give every machine the same command, and copies of the same files. Their paths may differ."
    )


def job_of(flags: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the ranks must share before any weights are there: the flags that matter, and the identity."""
    of_the_flags = {name: value for name, value in flags.items() if name not in _MAY_DIFFER.split()}
    # A model is known by its config and, once they are there on every machine, by its weights.
    return of_the_flags | {name: value for name, value in identity.items() if name not in _KNOWN_BY_CONTENT}


def weights_in(folder: Path) -> dict[str, str]:
    """Return a checksum of all of a model's weights, as a job to compare."""
    checksum = 0
    for name in sorted(model_files.weight_files(folder)):
        checksum = checksum_of(folder / name, checksum)
    return {"model weights": f"{_HASHED}{checksum:x}"}


def _shortened(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    if len(text) <= _LONGEST_SHOWN:
        return text
    return _HASHED + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _difference(name: str, theirs: str | None, first: str | None) -> str:
    if theirs is None or first is None or _HASHED in (theirs[:1], first[:1]):
        return name
    return f"{name} ({theirs}, against {first})"
