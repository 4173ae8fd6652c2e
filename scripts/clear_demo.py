"""Let `make demo` start anew: clear_demo.py FOLDER MODEL DATA [the user's flags].

Only an earlier demo's checkpoints and logs are removed. The new run writes over its other files.
"""

import argparse
import json
import re
import shutil
import sys
from pathlib import Path

_OF_A_RUN = re.compile(r"checkpoint-[0-9]+|runs|metrics\.jsonl")


def main() -> None:
    folder, model, data, *flags = sys.argv[1:]
    if not (will_train_in(Path(folder), flags) and holds_a_finished_demo(Path(folder), model, data)):
        return
    for path in Path(folder).iterdir():
        if not _OF_A_RUN.fullmatch(path.name):
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    Path(folder, "summary.json").unlink()


def will_train_in(folder: Path, flags: list[str]) -> bool:
    """Whether the demo, with these flags of the user's, is a new run in that folder that needs nothing from it."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--output_dir", "--output-dir", nargs="?", default=folder, const="")
    no_new_run = ["--plan", "--trial", "-h", "--help", "--help_all", "--resume_from_checkpoint"]
    no_new_run += ["--adapter", "--adapters", "--adapter_name_or_path", "--adapter-name-or-path"]
    parser.add_argument(*no_new_run, "--resume-from-checkpoint", dest="is_no_new_run", nargs="?", const=True)
    given = parser.parse_known_args(flags)[0]
    return not given.is_no_new_run and Path(given.output_dir).expanduser().resolve() == folder.resolve()


def holds_a_finished_demo(folder: Path, model: str, data: str) -> bool:
    """Whether the folder's run has ended, and had the demo's model and data."""
    try:
        settings = json.loads((folder / "summary.json").read_bytes())["settings"]
        files = [Path(name).resolve() for name in settings["data"]]
        return settings["model"] == model and files == [Path(data).resolve()]
    except (OSError, ValueError, KeyError, TypeError):
        return False


if __name__ == "__main__":
    main()
