"""Where requests and keys go. Every server and proxy here is a stand-in on the loopback."""

import threading

import pytest

from ascend_recipes.answers.generation.address import address_of, proxy_for
from ascend_recipes.answers.generation.client import Client
from ascend_recipes.base.console import UserError
from ascend_recipes.base.host import free_port
from tests.stand_ins.chat_servers import stand_in

THIS_MACHINE = ["127.0.0.1", "127.8.9.1", "127.1", "localhost", "LocalHost.", "a.localhost", "[::1]", "0.0.0.0"]
THIS_MACHINE += ["[::ffff:127.0.0.1]"]
OTHERS = ["llm.example.com", "192.0.2.7", "localhost.example.com", "127.0.0.1.example.com", "[2001:db8::1]"]


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.delenv("ENDPOINT_API_KEY", raising=False)


@pytest.mark.parametrize("host", THIS_MACHINE + OTHERS)
def test_only_another_machine_gets_a_proxy_and_https_for_a_key(host, monkeypatch):
    assert address_of(f"{host}:8000") == f"http://{host}:8000/v1"
    monkeypatch.setenv("ENDPOINT_API_KEY", "secret")
    monkeypatch.setenv("http_proxy", "proxy.example.com:3128")
    assert address_of(f"{host}:8000") == f"{'https' if host in OTHERS else 'http'}://{host}:8000/v1"
    assert address_of(f" HTTP://{host}/api/v3/chat/completions/ ") == f"http://{host}/api/v3"
    assert proxy_for(f"http://{host}:8000/v1") == ("http://proxy.example.com:3128" if host in OTHERS else None)


@pytest.mark.parametrize("typed", ["", "ftp://a", "a:80OO", "a:99999", "http://", "a b", "me:pw@a", "a/v1?key=pw"])
def test_what_is_no_address_is_refused_without_its_secret(typed):
    with pytest.raises(UserError, match="--endpoint") as refusal:
        address_of(typed)
    assert "pw" not in str(refusal.value)


def test_the_proxy_sees_nothing_for_this_machine_and_is_used_for_another(monkeypatch):
    through_the_proxy = []
    with (
        stand_in(lambda path, _: through_the_proxy.append(path) or (200, {"from": "proxy"})) as proxy,
        stand_in(lambda _, body: (200, body)) as server,
    ):
        monkeypatch.setenv("http_proxy", f"http://{proxy}")
        monkeypatch.setenv("all_proxy", f"socks5://{proxy}")
        monkeypatch.setenv("ENDPOINT_API_KEY", "secret")
        assert Client(server).call("echo", {"text": "\ud83d"}) == {"text": "\ud83d", "key": "Bearer secret"}
        assert not through_the_proxy
        assert Client("http://llm.invalid").call("models") == {"from": "proxy"}
        monkeypatch.setenv("no_proxy", "a.invalid,llm.invalid")
        assert proxy_for("http://llm.invalid/v1") is None
    assert through_the_proxy == ["http://llm.invalid/v1/models"]


def test_what_is_set_for_openai_itself_goes_to_no_other_server(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private\nAuthorization: private")
    seen = []
    with stand_in(lambda _, body: (200, body), seen) as server:
        assert Client(server).call("echo", {}) == {"key": None}
    assert seen and "private" not in str(seen)


def test_a_redirect_is_named_and_not_followed():
    reached = []
    with (
        stand_in(lambda path, _: reached.append(path) or (200, {})) as other,
        stand_in(lambda *_: (307, "", {"Location": f"http://{other}/v1/x"})) as server,
        pytest.raises(UserError, match=f"has moved to http://{other}/v1/x"),
    ):
        Client(server).call("x", {"text": "private"})
    assert not reached


def test_an_address_that_never_answered_and_a_request_that_took_too_long_are_not_tried_again(capsys):
    with pytest.raises(UserError, match=r"does not answer.*\nCheck the address"):
        Client(f"127.0.0.1:{free_port()}").call("models")
    released, tries = threading.Event(), []

    def reply(path, _):
        tries.append(path)
        assert path == "/v1/quick" or released.wait(60)
        return 200, {}

    with stand_in(reply) as server:
        client = Client(server)
        client.call("quick")
        with pytest.raises(UserError, match="gave no answer within"):
            client.call("slow", seconds=0.2)
        released.set()
    assert (tries, capsys.readouterr().err) == (["/v1/quick", "/v1/slow"], "")
