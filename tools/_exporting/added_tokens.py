"""Writing a run's new tokens into copies of the base's tokenizer files, whose form stays the maker's."""

from pathlib import Path

from ascend_recipes.base.console import say, some
from ascend_recipes.base.fetching.model_files import read_json
from ascend_recipes.runs.results.finished_run import FinishedRun
from ascend_recipes.runs.serving import stock_files

_FIELDS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


def write(run: FinishedRun, folder: Path) -> None:
    """Add the run's new tokens to the tokenizer files in `folder`."""
    own = run.base_tokenizer().added_tokens_decoder
    added = {i: token for i, token in run.tokenizer().added_tokens_decoder.items() if i not in own}
    if not added:
        return
    entries = {i: {name: getattr(token, name) for name in _FIELDS} for i, token in sorted(added.items())}

    tokenizer_file, config_file = folder / "tokenizer.json", folder / "tokenizer_config.json"
    if tokenizer := read_json(tokenizer_file):
        # An id is given in order, so any that only tokenizer_config.json lists must come first.
        listed = {token["id"] for token in tokenizer["added_tokens"]}
        earlier = {i: {name: getattr(token, name) for name in _FIELDS} for i, token in own.items() if i not in listed}
        tokenizer["added_tokens"] += [{"id": i, **entry} for i, entry in sorted((earlier | entries).items())]
        stock_files.write(tokenizer_file, tokenizer)
    config = read_json(config_file)
    if "added_tokens_decoder" in config or (config_file.exists() and not tokenizer):
        config.setdefault("added_tokens_decoder", {}).update({str(i): entry for i, entry in entries.items()})
        stock_files.write(config_file, config)
    if (ids_file := folder / "added_tokens.json").exists():
        stock_files.write(ids_file, read_json(ids_file) | {token.content: i for i, token in added.items()})
    say(f"The tokenizer gains {some(token.content for token in added.values())}.")
