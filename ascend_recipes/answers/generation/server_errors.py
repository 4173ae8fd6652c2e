"""What a server's failures mean, and what the user can do about each."""

from typing import Any

from ascend_recipes.answers.generation.address import EXAMPLE, JUDGE, api_key, key_variable
from ascend_recipes.base.console import UserError

# MindIE answers 424 for a prompt that is too long. A gateway's filter answers 403 or 451 for what it finds in one.
_ABOUT_THE_REQUEST = (400, 403, 413, 422, 424, 451)
# DashScope's two codes, and those of One API's gateways. They come with 400 and 403.
_UNPAID = ("Arrearage", "AllocationQuota.FreeTierOnly", "insufficient_user_quota", "pre_consume_token_quota_failed")
_OVER_A_MINUTES_TOKENS = "Request too large"  # how OpenAI's 429 begins for a row that no waiting would let through
_LONGEST_QUOTE = 300


class RequestFailed(UserError):
    """A failure that may lie with this one request, or else with the server or the account."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}\n{remedy}")
        self.cause = cause


class Refused(RequestFailed):
    """The server will not take the request, so another try is of no use."""


class NotFound(UserError):
    """The server has no such path or model. The message's first line is its reply, and the second a remedy."""


def for_status(address: str, status: int, error: Any, location: str, flag: str = "--endpoint") -> UserError:
    """Return the error for a reply of that flag's server. `error` is the reply's text, or its JSON's `error`."""
    variable, model_flag = key_variable(flag), "--judge_model" if flag == JUDGE else "--endpoint_model"
    fields = error if isinstance(error, dict) else {}
    code = fields["code"] if isinstance(fields.get("code"), str) else ""
    message = fields.get("message") or fields.get("detail") or error or "(nothing)"
    cause = f"{address} answered {f'{status} {code}'.strip()}: {quoted(message)}"
    if status == 402 or code in _UNPAID:
        return UserError(f"{cause}\nThe account has run out of money. Top it up.")
    if status == 401:
        has_a_key = f"The key in {variable} is wrong, or is for another service or region. Copy it again."
        return UserError(f"{cause}\n{has_a_key if api_key(flag) else f'Put its key in {variable}.'}")
    if status == 404:
        return NotFound(f"{cause}\nGive the API's address, {EXAMPLE}, and check {model_flag}.")
    if status == 429 and str(message).startswith(_OVER_A_MINUTES_TOKENS):
        return Refused(cause, "Lower --max_new_tokens, or raise the account's limit.")
    if status == 429:
        return UserError(f"{cause}\nLower --batch_size, and check that the account's quota is not used up.")
    if location:
        return UserError(f"{address} has moved to {quoted(location)}\nIf you trust that address, give it instead.")
    if status == 403:
        return Refused(cause, f"Check that the key in {variable} may use this model, and that the account is paid.")
    if status in _ABOUT_THE_REQUEST:
        return Refused(cause, "Check the account, and that the server's limit has room for --max_new_tokens.")
    return RequestFailed(cause, "The server's log says more.")


def quoted(said: object) -> str:
    """Return the start of what a server said, on one line, and without the key, which a server may repeat."""
    text = " ".join(str(said).split())
    for key in filter(None, [api_key(), api_key(JUDGE)]):
        text = text.replace(key, "KEY")
    return text[:_LONGEST_QUOTE]
