"""Which copy of a model a run was trained on, and fetching that one again."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ascend_recipes.base.fetching import clients

_COMMIT = re.compile("[0-9a-f]{40}")


@dataclass(frozen=True)
class TrainedOn:
    """What a run has recorded of its base model. An older run, or a checkpoint, has recorded less."""

    name: str = ""  # a folder or a hub id
    weights: str = ""  # `sample_of_weights`
    hub: str | None = None
    revision: str | None = None  # a commit on Hugging Face. ModelScope's cache names only the branch
    later_shards: str = ""  # `sample_of_later_shards`
    config: Mapping[str, Any] = field(default_factory=dict)  # `decisive_config`

    @classmethod
    def in_summary(cls, summary: Mapping[str, Any]) -> "TrainedOn":
        record = summary.get("base_model", {})
        hub, revision = record.get("hub"), str(record.get("revision"))
        return cls(
            record.get("name") or "",
            record.get("weights") or "",
            hub if hub in clients.HUBS else None,
            revision if _COMMIT.fullmatch(revision) else None,
            record.get("later_shards") or "",
            record.get("config") or {},
        )

    @classmethod
    def of_an_adapter(cls, adapter: str | None) -> "TrainedOn":
        """Return the record in a run's folder or in a checkpoint. It is empty for any other adapter, or for none."""
        if not adapter:
            return cls()
        summary, marker = (Path(adapter, name).expanduser() for name in ("summary.json", "complete.json"))
        try:
            if summary.is_file():
                return cls.in_summary(json.loads(summary.read_bytes()))
            run = json.loads(marker.read_bytes())["run"]
            return cls(weights=run["model weights"], later_shards=run.get("model shards", ""))
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return cls()


def origin(name: str, folder: Path) -> tuple[str, str | None]:
    """Return the hub in whose cache `folder` holds the model of that id, and its commit if the cache tells."""
    if folder.parent.parent.resolve() == clients.HuggingFace().folder(name, "model").resolve():
        return "huggingface", folder.name
    return "modelscope", None


def pinned(hub: clients.Hub, revision: str | None) -> clients.Hub:
    """Return the hub, held to that commit if it is Hugging Face."""
    return _AtCommit(revision) if revision and isinstance(hub, clients.HuggingFace) else hub


class _AtCommit(clients.HuggingFace):
    """Hugging Face's models as they were at one commit."""

    def __init__(self, commit: str) -> None:
        self._commit = commit

    def files(self, name: str, kind: str) -> list[str]:
        info = self._client.repo_info(name, repo_type=kind, revision=self._commit)  # a mirror may list only branches
        return [file.rfilename for file in info.siblings]

    def snapshot(self, name: str, patterns: list[str], cached: bool = False) -> Path:
        if not cached:
            self._download(name, clients.matching(self.files(name, "model"), patterns), self._commit)
        return self.folder(name, "model") / "snapshots" / self._commit
