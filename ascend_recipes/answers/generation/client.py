"""Calling a server through the `openai` package, which also tries again while the server is busy.

That package takes a second to import, so this module is imported only once the user has named a server.
"""

import json
import ssl
from time import sleep
from typing import Any

import httpx2
import openai

from ascend_recipes.answers.generation import server_errors
from ascend_recipes.answers.generation.address import EXAMPLE, address_of, api_key, proxy_for
from ascend_recipes.answers.generation.server_errors import RequestFailed
from ascend_recipes.base.console import UserError, first_line, say

RETRIES = 12  # with the package's pauses, about a minute
PAUSES_AFTER_GIVING_UP = (2, 8)  # seconds. There are few, since each of these tries may be paid for
_SECONDS_FOR_AN_ANSWER = 600
_SECONDS_TO_CONNECT = 15
_GIVEN_UP = ("abort", "error", "aborted", "insufficient_system_resource")  # vLLM's two, and DeepSeek's
_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "user-agent"}


class Client:
    """Sends requests to one server, from any thread. `flag` is the one that gave its address."""

    def __init__(self, typed: str, flag: str = "--endpoint") -> None:
        self.url, self._flag = address_of(typed, flag), flag
        self._we_chose_https = "://" not in typed and self.url.startswith("https")
        self._proxy = proxy_for(self.url)
        self._has_announced_a_wait = False
        try:
            connection = _Connection(self._proxy, api_key(flag))
            self._api = openai.OpenAI(
                base_url=self.url, api_key="unused", http_client=connection, on_retry=self._announce_a_wait
            )
        except httpx2.InvalidURL as error:
            raise UserError(f"{flag} {self.url} or its proxy is no address: {first_line(error)}. Check both.") from None
        except (ImportError, ValueError):  # their messages would show the proxy's password
            raise UserError(
                f"The proxy for {self.url} is no HTTP proxy. Name one in http_proxy and https_proxy, or name the "
                "server in no_proxy."
            ) from None

    def call(self, path: str, body: Any = None, seconds: int = _SECONDS_FOR_AN_ANSWER, retry: bool = True) -> Any:
        """Return the JSON that the server answers with. If it gives up in the middle of an answer, ask again."""
        pauses = list(PAUSES_AFTER_GIVING_UP) if retry else []
        while True:
            text = self.send(path, body, seconds, retry)
            try:
                reply = json.loads(text)
            except ValueError:
                remedy = f"Give the API's address, {EXAMPLE}."
                raise RequestFailed(f"{self.url}/{path} did not answer with JSON.", remedy) from None
            if not (reason := _reason_for_giving_up(reply)):
                return reply
            if not pauses:
                cause = f"{self.url}/{path} gave up in the middle of an answer ({reason})."
                raise RequestFailed(cause, "Try again later. The server's log says more.")
            sleep(pauses.pop(0))

    def send(self, path: str, body: Any, seconds: int, retry: bool = True) -> str:
        """POST `body`, or GET if it is None, and return the reply's text. A failure becomes an error with a remedy."""
        address = f"{self.url}/{path}"
        timeout = httpx2.Timeout(seconds, connect=_SECONDS_TO_CONNECT)
        options: openai.RequestOptions = {"timeout": timeout, "max_retries": RETRIES if retry else 0}
        try:
            if body is None:
                return self._api.get(path, cast_to=httpx2.Response, options=options).text
            content = json.dumps(body).encode()  # the package's own encoder fails on half an emoji
            return self._api.post(path, cast_to=httpx2.Response, content=content, options=options).text
        except openai.APIStatusError as error:
            location = error.response.headers["Location"] if error.response.has_redirect_location else ""
            raise server_errors.for_status(address, error.status_code, error.body, location, self._flag) from None
        except openai.APIConnectionError as error:
            raise self._unreachable(address, error.__cause__ or error, seconds) from None

    def _unreachable(self, address: str, error: BaseException, seconds: int) -> RequestFailed:
        if isinstance(error, httpx2.ReadTimeout):
            remedy = "If the server is slow, lower --batch_size or --max_new_tokens. If it hangs, start it again."
            return RequestFailed(f"{address} gave no answer within {seconds} seconds.", remedy)
        remedy = "Check the address, and that the server is running and has finished starting."
        if self._we_chose_https:
            remedy += " A key goes to another machine by HTTPS, unless you begin the address with http://."
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            remedy = "If you trust the server's certificate, name its file in SSL_CERT_FILE."
        if self._proxy:
            remedy += " The request went through a proxy; to go directly, name the server in no_proxy."
        return RequestFailed(f"{address} does not answer: {server_errors.quoted(first_line(error))}.", remedy)

    def _announce_a_wait(self, retry: Any) -> None:
        if not self._has_announced_a_wait:
            self._has_announced_a_wait = True
            what = f"answered {retry.status_code}" if retry.status_code else "does not answer"
            say(f"{self.url} {what}. Such a request is tried again, for about a minute.")


class _Connection(openai.DefaultHttpxClient):
    """Sends only our key, and only to the address that the user gave. It follows no redirect."""

    def __init__(self, proxy: str | None, key: str) -> None:
        super().__init__(proxy=proxy, trust_env=False, verify=ssl.create_default_context(), follow_redirects=False)
        self._key, self._has_answered = key, False

    def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        for name in set(request.headers) - _HEADERS:  # the package adds what OPENAI_... variables hold, for any server
            del request.headers[name]
        request.headers["Content-Type"] = "application/json"
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"
        try:
            response = super().send(request, **options)
        except httpx2.TransportError as error:
            # An address that has never answered is most likely wrong, and what took too long once would do so again.
            if not self._has_answered or isinstance(error, httpx2.ReadTimeout):
                raise openai.APIConnectionError(request=request) from error  # which the package does not retry
            raise
        self._has_answered = True
        return response


def _reason_for_giving_up(reply: Any) -> str:
    """Return why the reply holds only the start of an answer, if that is a fault of the server's that may pass."""
    try:
        return next((one["finish_reason"] for one in reply["choices"] if one["finish_reason"] in _GIVEN_UP), "")
    except (LookupError, TypeError):
        return ""
