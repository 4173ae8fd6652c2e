"""Judging a model that labels tickets: the preview, the figures, the page, and what "before" is."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from sklearn.metrics import f1_score

from ascend_recipes.answers.holding import held_model
from tests.helpers import results, support, tickets
from tests.helpers.results import EVALUATE, read
from tests.helpers.support import chat, refusal, run_script, write_jsonl


def evaluate(run, out, *flags):
    run_script(EVALUATE, run, "--use_cpu", "--output_dir", out, *flags)
    return read(out / "scores.json")


def table_of(out):
    with (out / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def judged(labeller, tmp_path_factory):
    """On rows of which every fourth has a label that the model won't give."""
    folder = tmp_path_factory.mktemp("judged")
    rows = [[id, text, label if n % 4 else "late"] for n, (id, text, label) in enumerate(tickets.rows(24, seed=5))]
    data = tickets.write_workbook(folder / "april.xlsx", April=[tickets.HEADER, *rows])
    evaluate(labeller, folder / "out", "--data", data)
    return folder / "out"


def test_the_preview_counts_the_labels_and_names_twins_conflicts_and_classes_without_a_held_out_row(
    model_folder, tmp_path, capsys
):
    rows = [[f"mail {n}", ("Billing", "Delivery")[n % 2]] for n in range(40)]
    rows += [["mail 0", "Delivery"], ["pay", "billing"]]
    data = tickets.write_workbook(tmp_path / "mails.xlsx", Mails=[["question", "answer"], *rows])
    run_script(support.ROOT / "tools/preview.py", data, "--model", model_folder)
    said = capsys.readouterr().out
    counts = [line.split()[::2] for line in said.partition("Held out\n")[2].splitlines()[:3]]
    assert counts == [["21", "Delivery"], ["20", "Billing"], ["1", "billing"]]
    assert '"Billing" (20) and "billing" (1)' in said
    assert f'{data}:2 is "Billing", {data}:42 is "Delivery"' in said
    assert '"billing"' in said.partition("Labels with no held-out row")[2].splitlines()[0]
    assert "With 2 rows held out" in said


def test_labels_get_their_own_scores(judged):
    scores, rows = read(judged / "scores.json"), table_of(judged)
    expected, answered = ([row[name] for row in rows] for name in ("expected", "after"))
    right = [row["right"] == "1" for row in rows]
    assert 0.6 < scores["after"]["accuracy"] == sum(right) / 24 < 1
    assert scores["after"]["macro_f1"] == pytest.approx(f1_score(expected, answered, average="macro"))
    assert scores["after"]["classes"]["late"].keys() == {"precision", "recall", "f1", "rows"}
    assert (scores["commonest"]["label"], scores["commonest"]["accuracy"]) == ("late", expected.count("late") / 24)
    assert (scores["judged_by"], scores["verdict"]) == (["accuracy", "macro_f1", "loss"], "better")
    for level in scores["by_confidence"]:
        sure = [row["right"] == "1" for row in rows if float(row["confidence"]) >= level["at_least"]]
        assert (level["answers"], level["accuracy"]) == (len(sure), pytest.approx(sum(sure) / len(sure)))
    page = (judged / "report.html").read_text()
    assert [word for word in ("Macro-F1", "chrF", "Perplexity", "Exact match") if word in page] == ["Macro-F1"]


def test_a_held_out_row_is_traced_to_its_ticket_and_the_base_is_asked_once(labeller, tmp_path, monkeypatch):
    first, asked, search = evaluate(labeller, tmp_path), [], held_model.LabelSearch
    for row in table_of(tmp_path):
        assert (row["file"], row["sheet"]) == (str(labeller.with_name("tickets.xlsx")), "March")
        assert [row["Ticket"].lstrip("'"), row["question"], row["expected"]] == tickets.rows(60)[int(row["line"]) - 3]
    monkeypatch.setattr(held_model, "LabelSearch", lambda *call: asked.append(call[0]) or search(*call))
    assert evaluate(labeller, tmp_path) == first
    assert (len(asked), first["max_new_tokens"] < 10) == (first["answers"], True)
    alone = evaluate(labeller, tmp_path, "--against", "none")
    assert (alone["before"], alone["verdict"], alone["after"]) == (None, None, first["after"])


def test_a_continued_run_is_judged_against_where_it_started(labeller, tmp_path):
    start = results.copied(labeller, tmp_path)
    rows = [chat(text, "café") for _, text, _ in tickets.rows(20, seed=2)]
    flags = ["--adapter", start, "--eval_data", labeller / "heldout.jsonl", "--max_steps", 4]
    base = Path(read(labeller / "summary.json")["base_model"]["name"])
    run = results.finished(base, tmp_path, "lora", *flags, rows=rows)
    scores = evaluate(run, tmp_path / "out")
    assert (scores["verdict"], scores["against"]) == ("worse", {"kind": "start", "name": "copy"})
    assert scores["before"]["loss"] == pytest.approx(read(labeller / "summary.json")["eval_loss_after"], rel=1e-4)
    of_the_base = evaluate(run, tmp_path / "out", "--against", "base")["before"]
    assert of_the_base["loss"] == pytest.approx(read(labeller / "summary.json")["eval_loss_before"], rel=1e-4)
    shutil.rmtree(start)
    scores = evaluate(run, tmp_path / "out")
    assert (scores["against"]["kind"], scores["against"]["name"]) == ("prompted", base.name)
    assert "is gone" in scores["cautions"][0]


def test_two_runs_are_compared_on_rows_that_neither_was_trained_on(labeller, model_folder, tmp_path):
    heldout = support.read_jsonl(labeller / "heldout.jsonl")
    other = results.finished(model_folder, tmp_path, "lora", "--eval_fraction", 0, rows=heldout[:5])
    scores = evaluate(labeller, tmp_path / "out", "--against", other)
    assert [row["question"] for row in table_of(tmp_path / "out")] == [
        row["messages"][1]["content"] for row in heldout[5:]
    ]
    assert (scores["verdict"], scores["differences"]["accuracy"]["rows"]) == ("better", len(heldout) - 5)
    own = evaluate(other, tmp_path / "own", "--data", write_jsonl(tmp_path / "rest.jsonl", heldout[5:]))
    assert scores["before"]["loss"] == pytest.approx(own["after"]["loss"])
    scores = evaluate(labeller, tmp_path / "out", "--against", other, "--data", tmp_path / "rows.jsonl")
    assert (scores["rows"], scores["rows_were_trained"], scores["verdict"]) == (5, True, None)
    assert "--against" in refusal(EVALUATE, labeller, "--model", other)


def test_a_run_with_another_system_prompt_is_asked_with_its_own(labeller, model_folder, tmp_path):
    other = tickets.train(model_folder, tmp_path, "--system", "my parcel", "--max_steps", 12)
    data = write_jsonl(tmp_path / "new.jsonl", [chat(text, label) for _, text, label in tickets.rows(12, seed=3)])
    scores = evaluate(labeller, tmp_path / "out", "--against", other, "--data", data)
    evaluate(other, tmp_path / "own", "--against", "none", "--data", data)
    assert [row["before"] for row in table_of(tmp_path / "out")] == [row["after"] for row in table_of(tmp_path / "own")]
    assert (scores["before"]["loss"], "was asked with its own" in scores["cautions"][0]) == (None, True)


def test_json_answers_get_their_own_scores_and_chinese_rows_a_chinese_page(labeller, tmp_path):
    rows = [chat(f"订单{n}还没有发货，请尽快处理", json.dumps({"单号": n}, ensure_ascii=False)) for n in range(3)]
    flags = ["--data", write_jsonl(tmp_path / "rows.jsonl", rows), "--max_new_tokens", 2]
    scores = evaluate(labeller, tmp_path / "out", *flags)
    assert (scores["task"], scores["after"]["valid_json"], scores["after"]["fields"]) == ("json", 0, {"单号": 0})
    assert "各字段的准确率" in (tmp_path / "out/report.html").read_text()
    assert evaluate(labeller, tmp_path / "out", *flags, "--language", "en") == scores
    assert "By field" in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
@pytest.mark.parametrize(("language", "classes"), [("en", 3), ("zh", 60)])
def test_the_page_of_labels_in_a_browser(language, classes, labeller, tmp_path):
    from playwright.sync_api import sync_playwright

    labels = [*tickets.TEAMS.values(), *(f"<b>类别 {number}" for number in range(classes - 3))]
    rows = [chat(f"{n} refund", labels[n % classes]) for n in range(120)]
    scores = evaluate(labeller, tmp_path / "out", "--data", write_jsonl(tmp_path / "a", rows), "--language", language)
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        page.goto((tmp_path / "out/report.html").as_uri())
        assert [page.locator(what).count() for what in ("#classes tr", "#matrix tr", "b")] == [classes + 1] * 2 + [0]
        assert page.locator("article:visible").count() == 120
        page.check("#only-wrong")
        assert page.locator("article:visible").count() == round(120 * (1 - scores["after"]["accuracy"])) < 120
        for width in (1280, 380):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_rows_of_one_label_show_no_more_than_guessing_does(labeller, tmp_path):
    rows = [{"question": question, "answer": answer} for _, question, answer in tickets.rows(30, 3) if answer == "late"]
    data = support.write_jsonl(tmp_path / "late.jsonl", rows)
    support.run_script(results.EVALUATE, labeller, "--data", data, "--against", "none", "--output_dir", tmp_path / "e")
    guessing, untested = results.read(tmp_path / "e/scores.json")["cautions"]
    assert 'no more accurate than always answering "late"' in guessing
    assert "thanks" in untested and "退款" in untested
