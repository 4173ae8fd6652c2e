"""Where requests to a server go: its address, its key, and the proxy on the way."""

import ipaddress
import os
import re
import socket
import urllib.request
from urllib.parse import urlsplit

from ascend_recipes.base.console import UserError

EXAMPLE = "such as http://127.0.0.1:8000/v1"
JUDGE = "--judge"  # the one flag whose server has a key of its own, since one command may also have an --endpoint


def address_of(typed: str, flag: str = "--endpoint") -> str:
    """Return the API's address, from what the user gave as that flag.

    If no scheme was typed, it is HTTPS where a key would leave this machine, and otherwise HTTP.
    """
    typed = typed.strip().rstrip("/").removesuffix("/chat/completions")
    scheme, _, rest = typed.partition("://") if "://" in typed else ("", "", typed)
    if scheme.lower() not in ("", "http", "https"):
        raise UserError(f"{flag} {typed} is no web address. Give one {EXAMPLE}.")
    host_and_port, _, path = rest.partition("/")
    if "@" in host_and_port or "?" in rest:
        raise UserError(f"{flag} holds a password or a query. Leave that out, and put a key in {key_variable(flag)}.")
    parts = re.fullmatch(r"(?:\[([\da-fA-F:.]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", host_and_port)
    if not parts or int(parts[3] or 0) > 65_535:
        raise UserError(f"{flag} {typed} has no host, or a port that is no number. Give an address {EXAMPLE}.")
    if not scheme:
        scheme = "https" if api_key(flag) and not is_this_machine(parts[1] or parts[2]) else "http"
    return f"{scheme.lower()}://{host_and_port}/{path or 'v1'}"


def key_variable(flag: str) -> str:
    """Return the name of the variable that holds the key of that flag's server."""
    return "JUDGE_API_KEY" if flag == JUDGE else "ENDPOINT_API_KEY"


def api_key(flag: str = "--endpoint") -> str:
    """Return the key of that flag's server, or an empty text."""
    key = os.environ.get(key_variable(flag), "").strip()
    if not (key.isascii() and key.isprintable()):  # the library's own refusal would show it
        raise UserError(f"{key_variable(flag)} holds a line break, or a letter that no key has. Copy the key again.")
    return key


def is_this_machine(host: str) -> bool:
    """Whether the host is a loopback address, or 0.0.0.0, which servers print as theirs. No name is looked up."""
    name = host.lower().rstrip(".")
    if name == "localhost" or name.endswith(".localhost"):
        return True
    try:
        address = ipaddress.ip_address(name if ":" in name else socket.inet_aton(name))  # which also reads 127.1
    except (OSError, ValueError):
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def proxy_for(url: str) -> str | None:
    """Return the proxy that the environment names for this address. This machine is never reached through one."""
    parts = urlsplit(url)
    proxy = urllib.request.getproxies().get(parts.scheme)
    if not proxy or is_this_machine(parts.hostname or "") or urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
