"""The files that tell a server's clients what to hold the answers to."""

import json
from pathlib import Path

from ascend_recipes.data.answer_sets.answer_set import AnswerSet

LABELS, GRAMMAR, SCHEMA = "answer_labels.json", "answer_labels.gbnf", "answer_schema.json"


def write(folder: Path, answer_set: AnswerSet) -> None:
    """Write the labels, as a JSON list and as a grammar for llama.cpp, or else the JSON schema."""
    texts = {}
    if answer_set.labels:
        texts[LABELS] = json.dumps(list(map(answer_set.as_trained, answer_set.labels)), indent=2, ensure_ascii=False)
        texts[GRAMMAR] = answer_set.grammar()
    if answer_set.schema:
        texts[SCHEMA] = json.dumps(answer_set.schema, indent=2, ensure_ascii=False)
    for name, text in texts.items():
        (folder / name).write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
