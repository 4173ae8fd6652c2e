"""Hugging Face and ModelScope behind one interface, and which to ask. Their clients are imported when needed."""

import contextlib
import functools
import json
import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock

from ascend_recipes.base import upstream
from ascend_recipes.base.console import UserError, first_line, say
from ascend_recipes.base.progress_bar import ProgressBar

FORMAT_VERSION = 1  # of the listings that are kept in the hubs' caches
SECONDS_TO_ANSWER = 5.0  # after that, a hub counts as out of reach
_SECONDS_FOR_A_FILE = 7 * 24 * 3600  # ModelScope's hour is too short for a 4 GB shard on a slow line
_FILES_AT_ONCE = 8
# Anyone can take a name on ModelScope. These makers' own model cards and READMEs link to theirs on both hubs.
SAME_OWNERS = ("Qwen", "deepseek-ai")
_ANY_PUBLIC_MODEL = "Qwen/Qwen2.5-7B-Instruct"
_HELP = "huggingface, modelscope, or auto: Hugging Face, and else ModelScope for Qwen and deepseek-ai (auto)"


def add_flag(parser: Any) -> None:
    """Add `--hub` to a parser, or to a part of its help."""
    parser.add_argument("--hub", choices=["auto", *HUBS], default="auto", metavar="NAME", help=_HELP)


def matching(files: list[str], patterns: list[str]) -> list[str]:
    """Return the top-level files that match one of the patterns."""
    return [file for file in files if "/" not in file and any(fnmatch(file, pattern) for pattern in patterns)]


def _complete(folder: Path, files: list[str]) -> Path:
    """Return the folder, or raise if it lacks one of these files."""
    for file in files:
        (folder / file).stat()
    return folder


class HuggingFace:
    """The Hugging Face hub. In its methods, `name` is a repository's id and `kind` is "model" or "dataset"."""

    title, token, mirror = "Hugging Face", "HF_TOKEN", "HF_ENDPOINT"

    @property
    def _client(self) -> Any:
        import huggingface_hub.constants

        if os.environ.get(self.mirror):
            # Xet takes the bytes from Hugging Face's own storage, whatever the endpoint, and has no fallback.
            if "HF_HUB_DISABLE_XET" not in os.environ:
                huggingface_hub.constants.HF_HUB_DISABLE_XET = True
            hooks = huggingface_hub.get_session().event_hooks["response"]
            if _keep_paging_on_the_mirror not in hooks:
                hooks.append(_keep_paging_on_the_mirror)
        return huggingface_hub

    def address(self, name: str, kind: str) -> str:
        """Return a URL of the repository, with which to test whether the hub answers."""
        return self._client.hf_hub_url(name, "config.json" if kind == "model" else "README.md", repo_type=kind)

    def folder(self, name: str, kind: str) -> Path:
        """Return the folder of the cache in which the repository's listing is kept."""
        return Path(self._client.constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}")

    def files(self, name: str, kind: str) -> list[str]:
        """List the repository's files."""
        return self._client.list_repo_files(name, repo_type=kind)

    def snapshot(self, name: str, patterns: list[str], cached: bool = False) -> Path:
        """Download a model's top-level files that match `patterns`, and return their folder.

        With `cached`, look only in the cache.
        """
        wanted = matching((last_listing if cached else listing)(self, name, "model"), patterns)
        if cached:
            options = {"allow_patterns": patterns, "ignore_patterns": ["*/*"], "local_files_only": True}
            return _complete(Path(self._client.snapshot_download(name, **options)), wanted)
        return Path(self._download(name, wanted or ["config.json"])[0]).parent

    def _download(self, name: str, files: list[str], revision: str | None = None) -> list[str]:
        """Download a model's files, and return their paths.

        Each is asked for by name, because `snapshot_download` needs a listing by commit, which a mirror may lack.
        """
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            download = functools.partial(self._client.hf_hub_download, name, revision=revision, tqdm_class=ProgressBar)
            return list(pool.map(download, files))

    def data_files(self, name: str, files: list[str]) -> list[Path]:
        """Download these files of a data set, and return their paths."""
        download = functools.partial(self._client.hf_hub_download, name, repo_type="dataset", tqdm_class=ProgressBar)
        return [Path(download(file)) for file in files]

    def cached_data(self, name: str) -> Path:
        """Return the folder of the cache that holds a data set's files."""
        folder = self.folder(name, "dataset")
        return folder / "snapshots" / (folder / "refs/main").read_text().strip()


def _keep_paging_on_the_mirror(response: Any) -> None:
    """Point a listing's link to its next page at the server that was asked. A mirror may leave Hugging Face's there."""
    if link := response.links.get("next"):
        next_page = response.request.url.copy_with(query=urlsplit(link["url"]).query.encode())
        response.headers["Link"] = f'<{next_page}>; rel="next"'


class ModelScope:
    """The ModelScope hub, with the same methods as `HuggingFace`."""

    title, token, mirror = "ModelScope", "MODELSCOPE_API_TOKEN", "MODELSCOPE_ENDPOINT"

    @property
    def _config(self) -> Any:
        os.environ.setdefault("MODELSCOPE_DOWNLOAD_TOTAL_TIMEOUT", str(_SECONDS_FOR_A_FILE))  # read on import
        from modelscope_hub import HubConfig

        return HubConfig()

    @property
    def _client(self) -> Any:
        config = self._config
        from modelscope_hub import HubApi, _download

        # The client has no switch for its progress bars, and would draw them into a log file.
        upstream.replace(_download, "tqdm", ProgressBar)
        return HubApi(config)

    def _client_for(self, name: str, kind: str) -> Any:
        """Return a client for the site that has the repository: there is a Chinese and an international one."""
        client = self._client
        return type(client)(self._config, endpoint=client.resolve_endpoint_for_read(name, repo_type=kind))

    def address(self, name: str, kind: str) -> str:
        return f"{self._config.endpoint}/api/v1/{kind}s/{name}"

    def cache(self) -> Path:
        return Path(self._config.cache_dir)

    def folder(self, name: str, kind: str) -> Path:
        return Path(self.cache(), ".ascend-recipes", f"{kind}s--{name.replace('/', '--')}")

    def files(self, name: str, kind: str) -> list[str]:
        return [file.path for file in self._client_for(name, kind).list_repo_files(name, kind) if not file.is_dir]

    def snapshot(self, name: str, patterns: list[str], cached: bool = False) -> Path:
        """Download a model's matching files or, with `cached`, find them in the cache, and return their folder.

        ModelScope's client takes any folder with a file in it for complete, so the folder is checked against the
        listing.
        """
        listed = (last_listing if cached else listing)(self, name, "model")
        options = {"allow_patterns": patterns, "ignore_patterns": ["*/*"], "local_files_only": cached}
        client = self._client if cached else self._client_for(name, "model")
        return _complete(client.download_repo(name, "model", **options), matching(listed, patterns))

    def data_files(self, name: str, files: list[str]) -> list[Path]:
        """Download these files of a data set, and return their paths.

        Their hashes are passed, because the client would otherwise keep a file that has changed on the hub.
        """
        client = self._client_for(name, "dataset")
        hashes = {file.path: file.sha256 for file in client.list_repo_files(name, "dataset")}
        return [client.download_file(name, "dataset", file, expected_sha256=hashes.get(file)) for file in files]

    def cached_data(self, name: str) -> Path:
        return self._client.download_repo(name, "dataset", local_files_only=True)


Hub = HuggingFace | ModelScope
HUBS: dict[str, Hub] = {"huggingface": HuggingFace(), "modelscope": ModelScope()}


def allowed(choice: str | None) -> list[Hub]:
    """Return the hubs that a value of `--hub` allows, in the order in which they are asked."""
    return list(HUBS.values()) if choice is None or choice == "auto" else [HUBS[choice]]


def is_from_modelscope(folder: Path) -> bool:
    """Whether the folder lies in ModelScope's cache."""
    return folder.resolve().is_relative_to(ModelScope().cache().resolve())


def listing(hub: Hub, name: str, kind: str) -> list[str]:
    """Ask a hub for a repository's files. The list is cached, to tell later whether a download was finished."""
    files, folder = sorted(hub.files(name, kind)), hub.folder(name, kind)
    with contextlib.suppress(OSError):  # a cache that can only be read gets no half download either
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "listing.json").write_text(json.dumps({"format_version": FORMAT_VERSION, "files": files}))
    return files


def last_listing(hub: Hub, name: str, kind: str) -> list[str]:
    """Return the files that `listing` last cached for a repository, or an empty list."""
    path = hub.folder(name, kind) / "listing.json"
    return json.loads(path.read_bytes())["files"] if path.exists() else []


def one_at_a_time(name: str) -> FileLock:
    """Return a lock that lets one process of each machine fetch this repository at a time.

    The others wait on a file, because a device barrier would time out.
    """
    return FileLock(Path(tempfile.gettempdir(), f"ascend-recipes-{os.getuid()}-{name.replace('/', '--')}.lock"))


def answers(hub: Hub, name: str, kind: str, refusals: tuple[int, ...] = (429,)) -> bool:
    """Whether the hub replies in time, with neither a server error nor a status in `refusals`.

    The request runs in a thread, because a blocked hub often hangs, and no timeout covers the DNS lookup.
    """
    from huggingface_hub import get_session

    address, replies = hub.address(name, kind), list[Any]()

    def ask() -> None:
        with contextlib.suppress(Exception):
            replies.append(get_session().head(address, timeout=SECONDS_TO_ANSWER, follow_redirects=False))

    if not _is_offline():
        thread = threading.Thread(target=ask, daemon=True)
        thread.start()
        thread.join(SECONDS_TO_ANSWER)
    # A bare 403 is a proxy's. The hub's own, for a gated model, says why.
    statuses = [reply.status_code for reply in replies if reply.status_code != 403 or "X-Error-Code" in reply.headers]
    return any(status < 500 and status not in refusals for status in statuses)


def _is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE  # TRANSFORMERS_OFFLINE sets it too


@contextlib.contextmanager
def downloading(name: str, kind: str, hub: Hub | None = None, choice: str | None = None) -> Iterator[Hub]:
    """Yield the hub to download from, and turn any error in the block into a `UserError` with a remedy.

    That hub is `hub`, or else one that `choice` allows.
    """
    asked = hub or allowed(choice)[0]
    try:
        if _is_offline():
            raise ConnectionError("HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set")
        asked = hub or _choose(name, kind, choice)
        yield asked
    except UserError:
        raise
    except Exception as error:  # a hub's own errors, its HTTP client's, and the disk's
        cause = next(iter(getattr(error, "failed_files", {}).values()), error)  # ModelScope's error wraps several
        raise UserError(_failure_message(cause, name, kind.replace("dataset", "data set"), asked)) from None


def _choose(name: str, kind: str, choice: str | None) -> Hub:
    """Return the first allowed hub, or the second if only that one answers and the name has the same owner there.

    If none answers in time, the first is used, with its client's own timeouts.
    """
    first, *others = allowed(choice)
    if answers(first, name, kind):
        return first
    # The name may be a private one, so the other hub is asked about a public one.
    other = next((hub for hub in others if answers(hub, _ANY_PUBLIC_MODEL, "model")), None)
    if not other:
        say(f"No hub has answered within {SECONDS_TO_ANSWER:g} s. Waiting for {_display_name(first)}.")
        return first
    if not name.lower().startswith(tuple(f"{owner.lower()}/" for owner in SAME_OWNERS)):
        raise UserError(
            f"{_display_name(first)} did not answer within {SECONDS_TO_ANSWER:g} s, and on {other.title} {name} may "
            "belong to someone else. If you trust its page there, pass --hub modelscope "
            f'(to make: ARGS="--hub modelscope"). Otherwise set {first.mirror} to a mirror, give a folder, or pass '
            "--hub huggingface to wait longer."
        )
    say(f"{_display_name(first)} did not answer, so {name} is sought on {other.title}, where it has the same owner.")
    return other


def _display_name(hub: Hub) -> str:
    """Return the hub's name for a message, with its mirror if one is set.

    Only the mirror's host is shown, because its address may hold a password.
    """
    address = os.environ.get(hub.mirror)
    if not address:
        return hub.title
    host = address.split("//")[-1].partition("/")[0].rpartition("@")[2]
    return f"{hub.title}'s mirror at {host}"


def _failure_message(error: Exception, name: str, noun: str, hub: Hub) -> str:
    """Return the cause and remedy of a failed download."""
    kinds = {base.__name__ for base in type(error).__mro__}
    other = next(flag for flag, one in HUBS.items() if one is not hub)
    if kinds & {"GatedRepoError", "AuthenticationError", "PermissionDeniedError"}:
        return f"The {noun} {name} is gated. Accept its terms on {hub.title}, and set {hub.token}."
    if kinds & {"RepositoryNotFoundError", "NotExistError"}:
        return (
            f"There is no folder {name}, and {_display_name(hub)} has no such {noun}. Check the spelling, or try --hub "
            f"{other}; a private one needs {hub.token}."
        )
    remedy = f"With no route to that hub, try --hub {other}, set {hub.mirror} to a mirror"
    if _is_offline():
        remedy = f"To use a hub, or a mirror in {hub.mirror}, unset that variable"
    elif "xet-read-token" in str(error):
        remedy = "This route has no Xet storage, so set HF_HUB_DISABLE_XET=1"
    elif "RequestTimeoutError" in kinds:
        remedy = f"On a slow line, raise MODELSCOPE_DOWNLOAD_TOTAL_TIMEOUT (seconds for a file), try --hub {other}"
    elif os.environ.get(hub.mirror):
        remedy = f"If the mirror is down or lacks it, set {hub.mirror} to another, try --hub {other}"
    return (
        f"There is no folder {name}, and the {noun} could not be downloaded from {_display_name(hub)} "
        f"({first_line(error)}). Check the spelling. The same command keeps the files that came. {remedy}, or "
        "download it elsewhere and give its folder."
    )
