"""A small text is cut finely enough to hold a twentieth of it out."""

import random

import pytest

from tests.helpers import support


def text_of(characters, seed, blank_lines):
    rng, lines = random.Random(seed), []
    while sum(map(len, lines)) < characters:
        lines.append(f"{len(lines)} {support.sentence(rng, 20)}\n" + "\n" * (blank_lines and rng.random() < 0.3))
    return "".join(lines).rstrip() + "\n"


@pytest.mark.parametrize("blank_lines", [False, True])
@pytest.mark.parametrize("characters", [12_000, 60_000])
def test_little_is_held_out_and_nothing_is_lost(characters, blank_lines, tokenizer, tmp_path):
    text, path = text_of(characters, characters, blank_lines), tmp_path / "a.txt"
    path.write_text(text, encoding="utf-8")
    records = support.read(path)[0]
    assert "".join(record["text"] for record in records) == text
    data = support.prepare(tokenizer, path, eval_fraction=None)
    assert 0.02 < data.heldout.tokens().sum() / data.train.tokens().sum() < 0.08
    path.write_text(text, encoding="utf-16", newline="\r\n")
    assert support.read(path)[0] == records
