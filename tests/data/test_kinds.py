"""A new kind of row needs only its own file and its line in the list, as docs/code.md says."""

import json
import shutil

import pytest

from ascend_recipes.base.console import UserError
from ascend_recipes.data.kinds import known
from tests.helpers import results, support
from tests.helpers.support import RECIPE, ROOT, chat


@pytest.fixture
def glossary(tmp_path, monkeypatch):
    """Some rows, with the manual's kind added to the known ones."""
    names = {}
    exec(support.example_under("Adding a kind of row"), names)
    monkeypatch.setitem(known.KINDS, "both_ways", names["BOTH_WAYS"])
    return support.write_jsonl(tmp_path / "rows.jsonl", [chat(f"order {n}", f"late parcel {n}") for n in range(12)])


def test_it_is_previewed_with_its_stored_field(glossary, model_folder, tokenizer, capsys):
    support.run_script(ROOT / "tools/preview.py", glossary, "--model", model_folder, "--both_ways", "--json")
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()[:2]]
    trained = [(one["is_reversed"], tokenizer.decode([i for i in one["labels"] if i >= 0])) for one in lines]
    assert trained == [(False, "late parcel 0<|im_end|>"), (True, "order 0<|im_end|>")]


def test_it_trains_and_is_evaluated_as_that_kind(glossary, model_folder, tmp_path):
    folder = shutil.copytree(RECIPE, tmp_path / "recipe")
    script = (folder / "train.py").read_text().replace("NextToken())", 'NextToken(), "both_ways")')
    (folder / "train.py").write_text(script)
    both = support.train(model_folder, glossary, tmp_path / "both", "--eval_fraction", 0.25, recipe=folder)
    usual = support.train(model_folder, glossary, tmp_path / "usual", "--eval_fraction", 0.25)
    assert (both["samples"], both["tokens"]) == (usual["samples"], pytest.approx(2 * usual["tokens"], rel=0.05))
    support.run_script(results.EVALUATE, tmp_path / "both", "--max_new_tokens", 2)
    scores = results.read(tmp_path / "both/evaluation/scores.json")
    assert scores["after"]["loss"] == pytest.approx(both["eval_loss_after"], rel=1e-4)


def test_a_kind_of_a_later_release_is_refused_by_name():
    with pytest.raises(UserError, match=r"No kind of row is called sounds\. Name one of answers, preferences"):
        known.kind_in({"reads": "sounds"})
