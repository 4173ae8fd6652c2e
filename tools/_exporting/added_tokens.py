"""Writing a run's new tokens into copies of the base's tokenizer files, whose form stays the maker's."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ascend_recipes.base.console import say, some
from ascend_recipes.runs.results.finished_run import FinishedRun

_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def write(run: FinishedRun, folder: Path) -> None:
    """Add the run's new tokens to the tokenizer files in `folder`."""
    own = run.base_tokenizer().added_tokens_decoder
    added = {i: token for i, token in run.tokenizer().added_tokens_decoder.items() if i not in own}
    if not added:
        return
    entries = {i: {name: getattr(token, name) for name in _FIELDS} for i, token in sorted(added.items())}

    def into_the_tokenizer(file: dict[str, Any]) -> None:
        # An id is given in order, so any that only tokenizer_config.json lists must come first.
        listed = {token["id"] for token in file["added_tokens"]}
        earlier = {i: {name: getattr(token, name) for name in _FIELDS} for i, token in own.items() if i not in listed}
        file["added_tokens"] += [{"id": i, **entry} for i, entry in sorted((earlier | entries).items())]

    def into_the_config(file: dict[str, Any]) -> None:
        if "added_tokens_decoder" in file or not (folder / "tokenizer.json").exists():
            file.setdefault("added_tokens_decoder", {}).update({str(i): entry for i, entry in entries.items()})

    _edit(folder / "tokenizer.json", into_the_tokenizer)
    _edit(folder / "tokenizer_config.json", into_the_config)
    _edit(folder / "added_tokens.json", lambda file: file.update({token.content: i for i, token in added.items()}))
    say(f"The tokenizer gains {some(token.content for token in added.values())}.")


def _edit(path: Path, change: Callable[[dict[str, Any]], None]) -> None:
    if path.exists():
        contents = json.loads(path.read_bytes())
        change(contents)
        path.write_text(json.dumps(contents, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
