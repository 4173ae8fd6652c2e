"""Fetching a data set's files from a hub or, when the hub does not answer, from its cache."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ascend_recipes.base.console import say
from ascend_recipes.base.fetching import clients
from ascend_recipes.base.fetching.clients import Hub

_Found = TypeVar("_Found")
_REFUSALS = (401, 403, 429)


def dataset_files(repository: str, hub: str | None = None) -> list[str]:
    """List the data set's files. Here and below, `hub` is a value of `--hub`."""
    files, _ = _ask_or_recall(repository, hub, lambda one: clients.listing(one, repository, "dataset"), _known_files)
    return files


def fetch_dataset(repository: str, files: list[str], hub: str | None = None) -> list[Path]:
    """Download these files, say where they came from, and return their paths."""
    paths, source = _fetch(repository, files, hub)
    say(f"{repository} comes from {source}.")
    return paths


def dataset_text(repository: str, file: str, hub: str | None = None) -> str:
    """Return the text of one file, such as the data set's card."""
    (path,), _ = _fetch(repository, [file], hub)
    return path.read_text(encoding="utf-8-sig", errors="replace")


def is_cached(repository: str, files: list[str], hub: str | None = None) -> bool:
    """Whether the cache of one allowed hub holds all these files."""
    return any(_cached_files(one, repository, files) for one in clients.allowed(hub))


def _fetch(repository: str, files: list[str], choice: str | None) -> tuple[list[Path], str]:
    return _ask_or_recall(
        repository,
        choice,
        ask=lambda hub: hub.data_files(repository, files),
        recall=lambda hub, _: _cached_files(hub, repository, files),
    )


def _ask_or_recall(
    repository: str, choice: str | None, ask: Callable[[Hub], list[_Found]], recall: Callable[[Hub, str], list[_Found]]
) -> tuple[list[_Found], str]:
    """Return a hub's answer, or else its cache's, and where it came from.

    The hub that served the data set before is kept, since the other's copy may differ.
    """
    with clients.one_at_a_time(repository):
        known = next((hub for hub in clients.allowed(choice) if _known_files(hub, repository)), None)
        if known and recall(known, repository):
            with contextlib.suppress(Exception):  # each client has its own errors for the network
                if clients.answers(known, repository, "dataset", _REFUSALS):
                    return ask(known), known.title
            if kept := recall(known, repository):  # again: ModelScope deletes a stale file before it fetches
                return kept, f"the cache, because {known.title} did not serve it"
        with clients.downloading(repository, "dataset", known, choice) as hub:
            return ask(hub), hub.title


def _cached_files(hub: Hub, repository: str, files: list[str]) -> list[Path]:
    """Return the paths of these files in the hub's cache, or an empty list if any is missing."""
    with contextlib.suppress(Exception):  # each client has its own errors for what its cache lacks
        folder = hub.cached_data(repository)
        if all((folder / file).is_file() for file in files):
            return [folder / file for file in files]
    return []


def _known_files(hub: Hub, repository: str) -> list[str]:
    """Return the data set's files as the hub last listed them, or else those in the cache.

    The listing comes first, so that half a download is not taken for the whole.
    """
    with contextlib.suppress(Exception):
        if listed := clients.last_listing(hub, repository, "dataset"):
            return listed
        folder = hub.cached_data(repository)
        return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return []
