"""With no flags, every row is learnt whole, thinking is not unlearnt, and the user's other columns stay private."""

import json
import os
import re
import stat

import pytest

from ascend_recipes.data.batches.packing import IGNORE
from ascend_recipes.data.kinds.answers import ANSWERS
from ascend_recipes.data.kinds.preferences import PREFERENCES
from ascend_recipes.data.kinds.prompts import PROMPTS
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.samples import cache, lengths
from ascend_recipes.data.samples.run_data import prepare, usable
from ascend_recipes.memory.fitting import Fitter
from common.tokenization.encoder import Encoder, Tokenization
from tests.helpers import results, support, tiny
from tests.helpers.support import RECIPE, ROOT, chat, recipe_flags, run_script, write_jsonl

EMPTY_BLOCK = "<think>\n\n</think>\n\n"


def rows_of(*sizes):
    """A row for each size, whose question has that many tokens, or a few more."""
    return [chat(f"{number}" + "7" * size, f"reply {number}") for number, size in enumerate(sizes)]


def planned(model, folder, rows, *flags):
    argv = recipe_flags(model, write_jsonl(folder / "rows.jsonl", rows), folder / "out", "--plan", *flags)
    with pytest.raises(SystemExit) as end:
        run_script(RECIPE / "train.py", *argv)
    return end.value.code


@pytest.fixture(scope="module")
def short_model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("short"), max_position_embeddings=3000)


def test_auto_holds_the_longest_row_and_still_splits_text_as_usual(tokenizer, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [*rows_of(5, 2100, 2400), {"text": "7" * 2500}])
    samples, rejected = usable([str(path)], ReadOptions(**lengths.up_to(32_768, ANSWERS)), Tokenization(tokenizer))
    found = samples.column("length").tolist()
    assert (rejected, samples.source.manifest["settings"]["max_length"], found[3]) == ([], found[2], 2048)
    assert found[2] > 2400 and all(sample[0].labels[-1] != IGNORE for sample in samples)


def test_auto_stops_if_many_rows_are_too_long_for_the_model_and_a_given_length_never_does(
    short_model, tmp_path, capsys
):
    assert "6 of 20 rows need more than the 3,000 tokens" in planned(
        short_model, tmp_path, rows_of(*[5] * 14, *[3000] * 6)
    )
    assert planned(short_model, tmp_path, rows_of(*[5] * 14, *[3000] * 6), "--max_length", 3000) == 0
    assert planned(short_model, tmp_path, rows_of(*[5] * 15, *[3000] * 5)) == 0
    assert "5 of 20 rows need more" in capsys.readouterr().err
    assert [lengths.may_be_lost(rows) for rows in (20, 1000)] == [5, 50]


def test_auto_gives_up_a_few_rows_that_the_memory_cannot_hold_and_no_more(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Fitter, "fits", lambda self, setup: min(self.formula.workload.longest, setup.max_length) < 2500)
    assert planned(model_folder, tmp_path, rows_of(*[5] * 20, 2200, 2600, 2700), "--eval_fraction", 0) == 0
    said = capsys.readouterr().err
    assert re.search(r"read again with --max_length 2,2\d\d", said) and "Training on 21 rows" in said
    assert planned(model_folder, tmp_path, rows_of(*[5] * 20, *[2600] * 6), "--eval_fraction", 0) == 1


def test_a_resumed_run_keeps_the_length_that_it_chose(short_model, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", rows_of(5, 5, 2100))
    first, second = (support.train(short_model, path, tmp_path / "out", "--max_steps", steps) for steps in (1, 2))
    assert (second["steps"], second["settings"]["max_length"]) == (2, first["settings"]["max_length"])
    assert 2100 < first["settings"]["max_length"] < 2200


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "qwen3_5_nothink"])
def test_the_empty_reasoning_block_is_in_the_prompt_and_real_reasoning_is_trained(template):
    tokenizer = tiny.tokenizer(template)
    encoder, question = Encoder(tokenizer, 999), chat("why")["messages"]

    def parts(answer):
        (span,) = encoder.encode(json.dumps(chat("why", answer))).samples[0]
        return span.ids[: span.trained[0][0]], tokenizer.decode(span.ids[span.trained[0][0] :])

    switched_off = tokenizer.apply_chat_template(question, add_generation_prompt=True, enable_thinking=False)
    assert parts("so") == (switched_off["input_ids"], "so<|im_end|>")
    assert encoder.prompt({"messages": question}) == switched_off["input_ids"]
    assert encoder.template.thinking_switch(False) is False
    assert parts("<think>\nhm\n</think>\n\nso")[1].endswith("hm\n</think>\n\nso<|im_end|>")


def test_a_reward_run_may_reason_unless_its_start_was_tuned_with_thinking_off(tmp_path):
    tokenizer, names = tiny.tokenizer("qwen3"), [str(write_jsonl(tmp_path / "rows.jsonl", rows_of(1, 2)))]
    tuned = prepare(names, ReadOptions(), Tokenization(tokenizer))
    summary = {"settings": tuned.settings, "training_rows": tuned.describe_training_rows()}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    for start, ending in ((None, "assistant\n"), (str(tmp_path), EMPTY_BLOCK)):
        (sequence,) = prepare(names, ReadOptions(kind=PROMPTS), Tokenization(tokenizer), start=start).train[0]
        assert tokenizer.decode(sequence.input_ids[: sequence.target_offsets()[0]]).endswith(ending)


def test_a_folder_that_was_prepared_with_the_block_trained_is_tokenised_again_for_a_new_run(tmp_path):
    tokenizer, names = tiny.tokenizer("qwen3"), [str(write_jsonl(tmp_path / "rows.jsonl", [*rows_of(1), {"a": 1}]))]
    folder = prepare(
        names, ReadOptions(max_bad_fraction=1, data_version=1), Tokenization(tokenizer)
    ).train.source.folder
    for version, trained in ((1, f"{EMPTY_BLOCK}reply 0<|im_end|>"), (2, "reply 0<|im_end|>")):
        data = prepare([str(folder)], ReadOptions(max_bad_fraction=1, data_version=version), Tokenization(tokenizer))
        (sequence,) = data.train[0]
        assert (tokenizer.decode(sequence.input_ids[sequence.target_offsets()[0] :]), len(data.rejected)) == (
            trained,
            1,
        )


def test_another_version_of_a_library_that_reads_files_is_another_entry_of_the_cache(tokenizer, chats, monkeypatch):
    before = usable([str(chats)], ReadOptions(), Tokenization(tokenizer))[0].source.folder
    monkeypatch.setattr("importlib.metadata.version", lambda name: "99")
    assert usable([str(chats)], ReadOptions(), Tokenization(tokenizer))[0].source.folder != before


def sheet_with_phones(folder):
    lines = [f"{n},1380013{n:04},question {n},reply {n},worse {n}" for n in range(40)]
    lines += ["40,13800130040,,no question,x", "41,13800130041,too,many,cells,here,1"]
    (folder / "sheet.csv").write_text("\n".join(["id,phone,question,answer,rejected", *lines]))
    return folder / "sheet.csv"


def files_with_a_phone(*folders):
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return [path for path in paths if re.search(rb"1380013\d{4}", path.read_bytes())]


@pytest.mark.parametrize("reads", [ANSWERS, PREFERENCES, PROMPTS])
def test_an_ignored_column_is_stored_nowhere_and_the_rows_are_private(reads, tokenizer, tmp_path):
    options = ReadOptions({"ignore": "phone"}, max_bad_fraction=0.5, kind=reads)
    (out := tmp_path / "out").mkdir()
    umask = os.umask(0o022)
    try:
        data = prepare([str(sheet_with_phones(tmp_path))], options, Tokenization(tokenizer), eval_fraction=0.5)
        data.write_rows(out)
    finally:
        os.umask(umask)
    assert len(data.rejected) == 2 and not files_with_a_phone(out, data.train.source.folder)
    assert "id" in support.read_jsonl(out / "heldout_origins.jsonl")[0]["columns"]
    for path in [*out.iterdir(), cache.root(), data.train.source.folder]:
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_no_file_of_a_run_its_evaluation_and_its_merge_holds_an_ignored_phone_number(model_folder, tmp_path):
    sheet, out = sheet_with_phones(tmp_path), tmp_path / "written"
    flags = ["--columns", "ignore=phone", "--max_bad_fraction", 0.5, "--eval_fraction", 0.2, "--max_steps", 2]
    support.train(model_folder, sheet, out / "run", *flags, "--learning_rate", 1e-2)
    evaluate = [results.EVALUATE, out / "run", "--use_cpu", "--max_new_tokens", 2]
    run_script(*evaluate)
    run_script(*evaluate, "--data", sheet, "--output_dir", out / "on-the-sheet")
    run_script(results.MERGE, out / "run", out / "merged")
    run_script(ROOT / "tools/preview.py", sheet, "--model", model_folder, *flags[:4], "--save", out / "prepared")
    assert not files_with_a_phone(out, cache.root().parent)
    for name, start in (("on", ["--adapter", out / "run"]), ("anew", ["--model", out / "merged"])):
        others = ["--columns", "prompt=question,response=answer", *flags[2:], *start]
        support.train(model_folder, sheet, out / name, *others)
    assert not files_with_a_phone(out, cache.root().parent)
