"""Servers with an OpenAI-style API, on loopback."""

import contextlib
import http.server
import json
import os
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

from ascend_recipes.base.host import free_port


@contextlib.contextmanager
def stand_in(reply, headers_seen=None):
    """A server whose `reply(path, body)` gives a status, what to send, and perhaps headers."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            if headers_seen is not None:
                headers_seen.append(dict(self.headers))
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            status, sent, *headers = reply(self.path, body | {"key": self.headers["Authorization"]})
            self.send_response(status)
            for name, value in dict(*headers).items():
                self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(BrokenPipeError):  # some tests kill the client
                self.wfile.write((sent if isinstance(sent, str) else json.dumps(sent)).encode())

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def completion(finish_reason="stop", logprobs=None, **message):
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason, "logprobs": logprobs}]}


@contextlib.contextmanager
def _running(command, port, health, **env):
    server = subprocess.Popen(command, env={**os.environ, **env})
    try:
        for _ in range(1200):
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}{health}"):
                break
            assert server.poll() is None
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def transformers_serve(model):
    """The real server of transformers, with this model."""
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--device", "cpu"]
    return _running([*command, "--host", "127.0.0.1", "--port", port], port, "/health", HF_HUB_OFFLINE="1")


def llama_server(programs, model):
    """The real server of llama.cpp, with this GGUF file."""
    port = free_port()
    command = [programs / "llama.cpp/bin/llama-server", "-m", model, "-c", "4096", "--threads", "1", "--offline"]
    return _running([*command, "--host", "127.0.0.1", "--port", port], port, "/health")


def ollama(programs, home):
    """The real server of Ollama, with no model yet, and with its cloud features off."""
    port = free_port()
    env = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    return _running([programs / "ollama/bin/ollama", "serve"], port, "/", **env)


def post(address, body):
    request = urllib.request.Request(address, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=30) as response:
        return json.load(response)


def create_in_ollama(programs, address, name, folder):
    env = {**os.environ, "OLLAMA_HOST": address}
    subprocess.run([programs / "ollama/bin/ollama", "create", name, "-f", folder / "Modelfile"], env=env, check=True)


def ollamas_prompt(address, name, body):
    reply = post(f"{address}/v1/chat/completions", body | {"model": name, "_debug_render_only": True})
    return reply["_debug_info"]["rendered_template"]
