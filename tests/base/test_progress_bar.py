"""A terminal gets a bar, and a log file gets plain lines."""

import io
import re
import sys
import types

from transformers.utils import logging

from ascend_recipes.base import progress_bar
from ascend_recipes.base.progress_bar import ProgressBar
from ascend_recipes.devices import hardware


def test_a_file_gets_a_plain_line_now_and_then(monkeypatch, capsys):
    clock = types.SimpleNamespace(now=0)
    monkeypatch.setattr(progress_bar, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    with ProgressBar(total=70, desc="Loading", mininterval=0, miniters=1) as bar:
        for _ in range(70):
            clock.now += 1
            bar.update()
            list(ProgressBar(range(2), leave=False))
    said = capsys.readouterr().err
    lines = [line.split(" [")[0] for line in said.splitlines()]
    assert lines == ["Loading: 43% 30/70", "Loading: 86% 60/70", "Loading: 100% 70/70"]
    assert said.replace("\n", "").isprintable()


def test_a_terminal_keeps_its_bar(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    list(ProgressBar(range(2), "Training"))
    assert "\rTraining: 100%|" in terminal.getvalue()


def test_transformers_writes_a_plain_line_into_a_file(capsys):
    logging.enable_progress_bar()
    hardware.configure_process("cpu")
    assert list(logging.tqdm(range(2), desc="Loading weights")) == [0, 1]
    assert re.fullmatch(r"Loading weights: 100% 2/2 \[.*\]\n", capsys.readouterr().err)
