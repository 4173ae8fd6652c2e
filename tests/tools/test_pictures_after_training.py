"""Each tool on a run that has learnt from pictures, against stock transformers and PEFT."""

import base64
import functools
import io
import re
import shutil

import openpyxl
import pytest
import torch
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file

from ascend_recipes.base.console import printable
from tests.helpers import pictures, proof, results, support
from tests.helpers.pictures import FAMILIES, MOST_TOKENS, Stock, workbooks
from tests.stand_ins import chat_servers

QUESTION = "<image>where is my order"
PREVIEW = support.ROOT / "tools/preview.py"


class Trained:
    def __init__(self, folder, family, **rows):
        self.folder, self.run, self.model = folder, folder / "run", pictures.save_model(folder / "model", family)
        data = support.write_jsonl(folder / "rows.jsonl", pictures.task_rows(folder, 12, **rows))
        self.summary = pictures.train(self.model, data, self.run, *proof.LEARNS)
        self.stock = Stock(self.model, MOST_TOKENS)
        self.tuned = PeftModel.from_pretrained(proof.stock_model(self.model), self.run)

    def answer(self, *images, question=QUESTION):
        return self.stock.answer(self.tuned, question, images)


@pytest.fixture(scope="module")
def runs_on(tmp_path_factory):
    return functools.cache(lambda family: Trained(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def trained(runs_on):
    return runs_on("qwen3_vl")


@pytest.fixture
def scans(tmp_path):
    sizes = [(160, 96), (160, 96), (64, 400), (1200, 900)]
    return [pictures.save(tmp_path / f"new/{seed}.png", seed, size) for seed, size in enumerate(sizes, 100)]


def predicted(run, *argv, out):
    support.run_script(results.PREDICT, run, *argv, "--output", out, "--max_new_tokens", 6)
    return support.read_jsonl(out) if out.suffix == ".jsonl" else openpyxl.load_workbook(out).active


@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_is_answered_in_one_batch_as_stock_answers_each_picture(family, runs_on, scans, tmp_path):
    trained = runs_on(family)
    rows = predicted(trained.run, scans[0].parent, out=tmp_path / "out.jsonl")
    assert [(row["picture"], row["prediction"]) for row in rows] == [(str(one), trained.answer(one)) for one in scans]
    assert len({row["confidence"] for row in rows}) == len(scans)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_merge_loads_in_stock_transformers_with_the_trainings_size_of_a_picture(family, runs_on, tmp_path):
    trained, merged, six = runs_on(family), tmp_path / "merged", pictures.six_rows(tmp_path)
    support.run_script(results.MERGE, trained.run, merged)
    assert load_file(merged / "model.safetensors").keys() == load_file(trained.model / "model.safetensors").keys()
    with torch.no_grad():
        want = trained.stock.loss(trained.tuned, six).item()
        assert Stock(merged).loss(proof.stock_model(merged), six).item() == pytest.approx(want, rel=1e-5)
    for script in (merged / "serve.sh", trained.run / "serve.sh"):
        assert "--limit-mm-per-prompt" in script.read_text()
    rows = predicted(merged, tmp_path / "large.png", out=tmp_path / "out.jsonl")
    assert rows[0]["prediction"] == trained.answer(tmp_path / "large.png")


def test_evaluate_needs_only_the_run_and_shows_the_pictures(trained, tmp_path):
    run = results.copied(trained.run, tmp_path)
    moved = (trained.folder / "scans").rename(trained.folder / "moved")
    try:
        support.run_script(results.EVALUATE, run, "--max_new_tokens", 3)
    finally:
        moved.rename(trained.folder / "scans")
    scores, summary = results.read(run / "evaluation/scores.json"), trained.summary
    losses = scores["before"]["loss"], scores["after"]["loss"]
    assert losses == pytest.approx((summary["eval_loss_before"], summary["eval_loss_after"]), rel=1e-5)
    page = (run / "evaluation/report.html").read_text()
    thumbnails = re.findall(r'class="thumbnail" .*? src="data:image/jpeg;base64,(.*?)"', page)
    assert [Image.open(io.BytesIO(base64.b64decode(one))).size for one in thumbnails] == [(160, 96)] * 3


def test_evaluate_gives_new_rows_the_runs_question_and_leaves_trained_pictures_out(trained, scans, tmp_path):
    again = [shutil.copy(path, tmp_path / f"again-{path.name}") for path in (trained.folder / "scans").iterdir()]
    data = support.write_jsonl(tmp_path / "new.jsonl", [{"image": str(one), "answer": "late"} for one in scans + again])
    support.run_script(results.EVALUATE, trained.run, "--data", data, "--output_dir", tmp_path / "evaluation")
    table = (tmp_path / "evaluation/rows.csv").read_text()
    assert (table.count("where is my order"), table.count("again-")) == (len(scans) + 3, 3)


def test_fields_are_scored_and_written_into_the_users_own_workbook(scans, tmp_path):
    model = pictures.save_model(tmp_path / "model")
    rows = [[pictures.noise(seed), f"order {seed}", f"{seed}.50"] for seed in range(8)]
    data = workbooks.with_pictures(tmp_path / "known.xlsx", "in cells", ["scan", "shop", "total"], rows)
    pictures.train(model, data, tmp_path / "run", *proof.LEARNS, "--max_steps", 1, "--metric_for_best_model", "loss")
    support.run_script(results.EVALUATE, tmp_path / "run", "--max_new_tokens", 8)
    assert results.read(tmp_path / "run/evaluation/scores.json")["after"]["fields"].keys() == {"shop", "total"}

    new = [["a", Image.open(scans[0])], ["b", None], ["c", Image.open(scans[2])]]
    sheet = workbooks.with_pictures(tmp_path / "new.xlsx", "floating", ["id", "scan"], new)
    answered = predicted(tmp_path / "run", sheet, out=tmp_path / "out.xlsx")
    header, *cells = answered.values
    by_file = predicted(tmp_path / "run", scans[0], scans[2], out=tmp_path / "out.jsonl")
    answers = [line[header.index("prediction")] for line in cells]
    assert answers == [by_file[0]["prediction"], None, by_file[1]["prediction"]]
    assert "no picture" in cells[1][header.index("reason")]
    assert len(answered._images) == 2


def test_labels_are_scored_behind_each_rows_own_picture(scans, tmp_path):
    labels = ["late", "refund"]
    trained = Trained(tmp_path, "qwen3_vl", answer=lambda rng: rng.choice(labels))
    for scan, answer in zip(scans, predicted(trained.run, *scans, out=tmp_path / "out.jsonl"), strict=True):
        logprobs = []
        for label in labels:
            rows = support.write_jsonl(tmp_path / "one.jsonl", [pictures.row([str(scan)], QUESTION, label)])
            tokens = len(trained.stock.tokenizer.encode(label)) + 1
            logprobs.append(-tokens * trained.stock.loss(trained.tuned, rows).item())
        shares = torch.tensor(logprobs).softmax(0)
        assert answer["prediction"] == labels[shares.argmax()]
        assert answer["confidence"] == pytest.approx(shares.max().item(), abs=1e-3)


def test_each_page_of_a_scan_gets_a_row_and_a_damaged_file_gets_its_reason(trained, scans, tmp_path):
    folder = scans[0].parent
    pictures.noise(1).save(folder / "batch, 1.pdf", save_all=True, append_images=[pictures.noise(2)])
    scans[1].write_bytes(scans[1].read_bytes()[:150])
    (folder / "notes.txt").write_text("call the bank")
    rows = predicted(trained.run, folder, out=tmp_path / "out.jsonl")
    assert [row.get("page") for row in rows] == [None] * 4 + [1, 2]
    assert [bool(row["prediction"]) for row in rows] == [True, False, True, True, True, True]
    assert "cut short" in rows[1]["reason"]
    assert rows[4]["confidence"] != rows[5]["confidence"]


def test_a_folder_with_pictures_and_rows_or_with_nothing_to_learn_is_refused(trained, scans):
    folder = scans[0].parent
    assert "no answers to learn" in support.refusal(PREVIEW, folder, "--model", trained.model)
    predicted(trained.run, folder, out=folder / "earlier.xlsx")
    assert f"as in {folder}/*.png" in support.refusal(results.PREDICT, trained.run, folder)


def test_a_server_gets_each_picture_upright_and_at_the_trainings_size(trained, tmp_path):
    on_its_side = Image.Exif()
    on_its_side[274] = 6
    pictures.noise(0, (1000, 800)).save(tmp_path / "photo.jpg", exif=on_its_side)
    asked = []

    def reply(path, body):
        asked.append(body)
        return chat_servers.completion(content="late")

    with chat_servers.stand_in(reply) as address:
        served = ["--endpoint", address, "--endpoint_model", "tuned"]
        rows = predicted(trained.run, tmp_path / "photo.jpg", *served, out=tmp_path / "out.jsonl")
    picture, text = asked[-1]["messages"][0]["content"]
    sent = Image.open(io.BytesIO(base64.b64decode(picture["image_url"]["url"].partition(",")[2])))
    assert (rows[0]["prediction"], text["text"], sent.size) == ("late", "where is my order", (128, 160))


def test_chat_takes_pictures_by_a_flag_and_by_a_command(trained, scans, capsys, monkeypatch):
    def said(*argv):
        capsys.readouterr()
        support.run_script(results.CHAT, trained.run, *argv, "--max_new_tokens", 6)
        return capsys.readouterr()

    assert said("--image", scans[0]).out.strip() == printable(trained.answer(scans[0]))
    two = trained.answer(*scans[2:], question="<image><image>late")
    assert said("--image", *scans[2:], "--prompt", "late").out.strip() == printable(two)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"/image absent.png\n/image '{scans[3]}'\n"))
    typed = said()
    assert "there is no file absent.png" in typed.err
    assert printable(trained.answer(scans[3])) in typed.out


def test_the_preview_shows_what_the_model_sees_and_saves_a_folder_that_needs_no_other_file(trained, tmp_path, capsys):
    six, saved = pictures.six_rows(tmp_path / "own"), tmp_path / "prepared"
    flags = ["--model", trained.model, "--max_image_tokens", MOST_TOKENS, "--samples", 6, "--save", saved]
    support.run_script(PREVIEW, six, *flags)
    shown = capsys.readouterr().out
    assert "where is <|vision_start|>(15 tokens of a picture)<|vision_end|>my order" in shown
    assert Image.open(re.search("900 x 700 pixels, which the model sees at 160 x 96: (.*)", shown)[1]).size == (160, 96)

    step = pictures.first_step(trained.model, six, tmp_path)
    shutil.rmtree(six.parent)
    pictures.train(trained.model, saved, tmp_path / "run", *step.flags())
    step.assert_taken_in(tmp_path / "run")


@pytest.mark.parametrize("tool", ["export_gguf", "export_onnx", "export_w8a8"])
def test_an_export_without_a_tower_says_so_before_it_starts(tool, trained, tmp_path):
    assert "has learnt from pictures" in support.refusal(support.ROOT / f"tools/{tool}.py", trained.run, tmp_path / "o")
    assert not list(tmp_path.iterdir())


def test_what_would_answer_without_seeing_the_picture_is_refused(trained, runs, scans):
    assert "takes no pictures" in support.refusal(results.CHAT, runs(), "--image", scans[0], "--prompt", "late")
    assert "takes no pictures" in support.refusal(results.EVALUATE, trained.run, "--against", runs())
    assert "not shown" in support.refusal(results.EVALUATE, trained.run, "--judge", "http://127.0.0.1:9/v1")
    assert "--prompt" in support.refusal(results.PREDICT, trained.model, scans[0].parent)
