"""Hugging Face and ModelScope behind one face, and which of them to ask. Their clients are imported when needed."""

import argparse
import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.console import UserError, first_line, say

PATIENCE = 5.0  # seconds in which a hub must answer
wanted = "auto"  # as `--hub` last said


def add_flag(parser: argparse.ArgumentParser) -> None:
    def choose(name: str) -> str:
        global wanted
        wanted = name if name in (*HUBS, "auto") else wanted
        return name

    if "--hub" not in parser._option_string_actions:
        parser.add_argument("--hub", type=choose, choices=["auto", *HUBS], default="auto", help="for ids (%(default)s)")


class HuggingFace:
    title, token = "Hugging Face", "HF_TOKEN"

    def address(self, name: str, kind: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(name, "config.json" if kind == "model" else "README.md", repo_type=kind)

    def snapshot(self, name: str, patterns: list[str], cached: bool = False) -> Path:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"], local_files_only=cached))

    def data_files(self, name: str) -> list[str]:
        from huggingface_hub import list_repo_files

        return list_repo_files(name, repo_type="dataset")

    def data_file(self, name: str, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, file, repo_type="dataset"))

    def cached_data(self, name: str) -> Path:
        from huggingface_hub import constants

        folder = Path(constants.HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}")
        return folder / "snapshots" / (folder / "refs/main").read_text().strip()


class ModelScope:
    title, token = "ModelScope", "MODELSCOPE_API_TOKEN"

    @property
    def _api(self) -> Any:
        from modelscope_hub import HubApi, HubConfig

        return HubApi(HubConfig())

    def address(self, name: str, kind: str) -> str:
        from modelscope_hub import HubConfig

        return f"{HubConfig().endpoint}/api/v1/{kind}s/{name}"

    def snapshot(self, name: str, patterns: list[str], cached: bool = False) -> Path:
        options = {"allow_patterns": patterns, "ignore_patterns": ["*/*"]}
        return self._api.download_repo(name, "model", local_files_only=cached, **options)

    def data_files(self, name: str) -> list[str]:
        return [file.path for file in self._api.list_repo_files(name, "dataset") if not file.is_dir]

    def data_file(self, name: str, file: str) -> Path:
        return self._api.download_file(name, "dataset", file)

    def cached_data(self, name: str) -> Path:
        return self._api.download_repo(name, "dataset", local_files_only=True)


Hub = HuggingFace | ModelScope
HUBS: dict[str, Hub] = {"huggingface": HuggingFace(), "modelscope": ModelScope()}


def allowed() -> list[Hub]:
    return list(HUBS.values()) if wanted == "auto" else [HUBS[wanted]]


def that_answers(name: str, kind: str) -> Hub | None:
    """Hugging Face before ModelScope. One that is blocked often hangs, and a client would wait for minutes."""
    if is_offline():
        return None
    return next((hub for hub in allowed() if _answers(hub.address(name, kind))), None)


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE  # TRANSFORMERS_OFFLINE sets it too


def _answers(address: str) -> bool:
    """On a thread, because no timeout covers looking up a name. A refusal for want of a token is an answer."""
    from huggingface_hub import get_session

    statuses: list[int] = []

    def ask() -> None:
        with contextlib.suppress(Exception):
            statuses.append(get_session().head(address, timeout=PATIENCE, follow_redirects=False).status_code)

    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(PATIENCE)
    return bool(statuses) and statuses[0] < 500 and statuses[0] != 403


@contextlib.contextmanager
def downloading(name: str, kind: str, hub: Hub | None) -> Iterator[Hub]:
    """If no hub answered in time, the first one gets its client's own patience."""
    noun, asked = kind.replace("dataset", "data set"), hub or allowed()[0]
    try:
        if is_offline():
            raise ConnectionError("HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set")
        say(f"Fetching {name} from {asked.title}." + " No hub has answered yet." * (not hub))
        yield asked
    except UserError:
        raise
    except Exception as error:  # a hub's own errors, its HTTP client's, and the disk's
        kinds = {base.__name__ for base in type(error).__mro__}
        if kinds & {"GatedRepoError", "AuthenticationError", "PermissionDeniedError"}:
            raise UserError(
                f"The {noun} {name} is gated. Accept its terms on {asked.title}, and set {asked.token}."
            ) from None
        if kinds & {"RepositoryNotFoundError", "NotExistError"}:
            other = next(flag for flag, one in HUBS.items() if one is not asked)
            raise UserError(
                f"There is no folder {name}, and {asked.title} has no such {noun}. Check the spelling, or try --hub "
                f"{other}; a private one needs {asked.token}."
            ) from None
        raise UserError(
            f"There is no folder {name}, and the {noun} could not be downloaded from {asked.title} "
            f"({first_line(error)}). The same command keeps the files that came. With no route to a hub, set "
            "HF_ENDPOINT to a mirror, or download it elsewhere and give its folder."
        ) from None
