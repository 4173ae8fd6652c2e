"""Middleware for vLLM that asks for VLLM_API_KEY on every path but /health.

vLLM's own check leaves out /invocations, which answers any prompt, and /tokenize, which shows the system prompt.
This file is copied to the server, so it imports only the standard library.
"""

import os
import secrets
from typing import Any


class RequireKey:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._key = os.environ["VLLM_API_KEY"].encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if self._is_allowed(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body", "body": b'{"error": "Unauthorized"}'})

    def _is_allowed(self, scope: dict[str, Any]) -> bool:
        # A browser asks with OPTIONS, and with no key, whether it may send a request.
        if scope["type"] == "lifespan" or scope["path"] == "/health" or scope.get("method") == "OPTIONS":
            return True
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return bool(key) and scheme.lower() == b"bearer" and secrets.compare_digest(key, self._key)
