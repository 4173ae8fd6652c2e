"""Which interface the ranks of several machines use."""

import os
import socket

import pytest

from ascend_recipes.base import host


@pytest.mark.parametrize(("address", "interface"), [("node-0", "bond0"), ("localhost", None), ("127.0.1.1", None)])
def test_a_machine_whose_own_name_is_the_loopback_takes_the_default_route(address, interface, monkeypatch):
    routes = "Iface\tDestination\tGateway\ndocker0\t000011AC\t00000000\nbond0\t00000000\t0100000A\n"
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [(socket.AF_INET, 0, 0, "", ("127.0.1.1", 1))])
    monkeypatch.setattr(host.Path, "read_text", lambda _: routes)
    host.send_collectives_toward(address)
    assert os.environ.get("GLOO_SOCKET_IFNAME") == interface
