"""Calling a server with an OpenAI-style API: its address, its key, further tries, and errors with a remedy."""

import http.client
import json
import os
import re
import urllib.error
import urllib.request
from time import sleep
from typing import Any

from common.base.console import UserError, first_line

PAUSES = (1, 2, 4, 8, 16, 32)  # seconds before each further try
_LONGEST_PAUSE = 120  # whatever Retry-After asks for
SECONDS_FOR_AN_ANSWER = 600
_EXAMPLE = "such as http://127.0.0.1:8000/v1"
_MAY_PASS = (408, 425, 429, 500, 502, 503, 504, 529)
_ABOUT_THE_REQUEST = (400, 413, 422)


class _MayPass(UserError):
    """A failure that is worth another try, after `pause` seconds if the server has named some."""

    def __init__(self, message: str, pause: float = 0) -> None:
        super().__init__(message)
        self.pause = pause


class Refused(UserError):
    """The server works, and will not take this one request."""


class NotFound(UserError):
    """The server has no such path or model. The message's first line is its reply, and the second a remedy."""


def address_of(url: str, flag: str = "--endpoint") -> str:
    """Return the API's address, from what the user gave as that flag."""
    url = url.strip().rstrip("/").removesuffix("/chat/completions")
    url = url if "://" in url else f"http://{url}"
    if not url.lower().startswith(("http://", "https://")):
        raise UserError(f"{flag} {url} is no web address. Give one {_EXAMPLE}.")
    if "@" in url.split("/")[2] or "?" in url:
        raise UserError(f"{flag} holds a password or a query. Leave that out, and put a key in ENDPOINT_API_KEY.")
    if not re.fullmatch(r"(\[.*\]|[^:]+)(:\d{1,5})?", url.split("/")[2]):
        raise UserError(f"{flag} {url} has no host, or a port that is no number. Give an address {_EXAMPLE}.")
    return f"{url}/v1" if url.count("/") == 2 else url  # a bare host gets the usual path


class Client:
    """Sends requests to one server. `flag` is the one that gave its address."""

    def __init__(self, url: str, flag: str = "--endpoint") -> None:
        self.url, self._has_answered = address_of(url, flag), False

    def call(self, path: str, body: Any, seconds: int, answers_in_json: bool = True) -> Any:
        """Return the server's reply, and try again after a failure that may pass."""
        for pause in PAUSES:
            try:
                return self._send(path, body, seconds, answers_in_json)
            except _MayPass as failure:
                sleep(min(max(pause, failure.pause), _LONGEST_PAUSE))
        return self._send(path, body, seconds, answers_in_json)

    def _send(self, path: str, body: Any, seconds: int, answers_in_json: bool) -> Any:
        """POST `body`, or GET if it is None, and return the reply. A failure becomes an error with a remedy."""
        address = f"{self.url}/{path}"
        try:
            request = urllib.request.Request(
                address, body and json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
            if key := _key():
                request.add_unredirected_header("Authorization", f"Bearer {key}")
            with urllib.request.urlopen(request, timeout=seconds) as response:
                reply = json.load(response) if answers_in_json else response.read()
        except urllib.error.HTTPError as error:
            raise _explained(address, error) from None
        except json.JSONDecodeError:
            raise self._failure(f"{address} did not answer with JSON. Give the API's address, {_EXAMPLE}.") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._failure(
                f"{address} does not answer: {first_line(error)}. Check the address, that the server has finished "
                "starting and, behind a proxy, that no_proxy names it."
            ) from None
        self._has_answered = True
        if _was_given_up(reply):
            raise _MayPass(f"{address} gave up in the middle of an answer. The server's log says why.")
        return reply

    def _failure(self, message: str) -> UserError:
        """A server that has worked may work again. One that never has is most likely a wrong address."""
        return _MayPass(message) if self._has_answered else UserError(message)


def _key() -> str:
    key = os.environ.get("ENDPOINT_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):  # the library's own refusal would show it
        raise UserError("ENDPOINT_API_KEY holds a line break, or a letter that no key has. Copy the key again.")
    return key


def _explained(address: str, error: urllib.error.HTTPError) -> UserError:
    try:
        said = " ".join(error.read(3000).decode(errors="replace").split())
    except (OSError, http.client.HTTPException):  # the body was cut off
        said = ""
    said = (said.replace(_key(), "KEY") if _key() else said)[:300]  # a server may repeat it
    what = f"{address} answered {error.code} {error.reason}: {said}"
    if error.code in _MAY_PASS:
        wait = error.headers.get("Retry-After", "")
        remedy = "Lower --batch_size." if error.code == 429 else "The server's log says more."
        return _MayPass(f"{what}\n{remedy}", int(wait) if wait.isdecimal() else 0)
    if error.code in _ABOUT_THE_REQUEST:
        return Refused(f"{what} If the prompt is too long, raise the server's limit or lower --max_new_tokens.")
    if error.code == 404:
        return NotFound(f"{what}\nGive the API's address, {_EXAMPLE}, and check --endpoint_model.")
    remedy = "Put its key in ENDPOINT_API_KEY." if error.code in (401, 403) else "Its log says more."
    return UserError(f"{what}\n{remedy}")


def _was_given_up(reply: Any) -> bool:
    """Whether the reply holds only the start of an answer, as vLLM's does when it shuts down."""
    try:
        return reply["choices"][0]["finish_reason"] in ("abort", "error")
    except (LookupError, TypeError):
        return False
