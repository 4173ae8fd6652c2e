"""A model that reasons gets its maker's sampling and room to finish, in every tool."""

import csv
import json

import pytest
from transformers import AutoTokenizer

from ascend_recipes.answers.generation.decoding import Completion, Decoder
from ascend_recipes.answers.generation.sampling import GREEDY, Sampling
from ascend_recipes.models.run_models import Models
from tests.helpers import results, support, tiny
from tests.helpers.results import CHAT, EVALUATE, PREDICT, read
from tests.helpers.support import GRPO, SHARED, chat, run_script
from tests.stand_ins.chat_servers import completion, stand_in

MAKERS = {"temperature": 0.7, "top_k": 30, "top_p": 0.9}
ROWS = [chat(f"{number} late", f"<think>\nso\n</think>\n\nthe order is {number}") for number in range(30)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("base"), "qwen3", "qwen3")
    path = folder / "generation_config.json"
    path.write_text(json.dumps(read(path) | MAKERS | {"do_sample": True}))
    return folder


@pytest.fixture(scope="module")
def reasoner(base, tmp_path_factory):
    return results.finished(base, tmp_path_factory.mktemp("reasoner"), rows=ROWS)


@pytest.fixture
def scripted(base, monkeypatch):
    """Both models answer rightly, after so many tokens of reasoning. Returns each call's limit and sampling."""
    tokenizer, calls, in_use = AutoTokenizer.from_pretrained(base), [], {}
    use = Models.use
    monkeypatch.setattr(Models, "use", lambda self, tuned: in_use.update(tuned=tuned) or use(self, tuned))

    def script(before, after):
        def rest_of(prompt, limit):
            asked, _, written = tokenizer.decode(prompt).rpartition("assistant\n")
            number = asked.rpartition("user\n")[2].split()[0]
            reasoning = "late" + " late" * ((after if in_use["tuned"] else before) - 1)
            whole = tokenizer.encode(f"<think>\n{reasoning}\n</think>\n\nthe order is {number}")
            rest = whole[len(tokenizer.encode(written)) :]
            stop_id = tokenizer.eos_token_id if len(rest) < limit else None
            return Completion(rest[:limit], [0.0] * len(rest[:limit]), bool(stop_id), stop_id)

        def complete(_, prompts, limit, sampling=GREEDY, seeds=None, **__):
            calls.append((limit, sampling))
            return [rest_of(prompt, limit) for prompt in prompts]

        monkeypatch.setattr(Decoder, "complete", complete)
        return calls

    return script


def evaluate(run, out, *flags):
    run_script(EVALUATE, run, "--use_cpu", "--output_dir", out, *flags)
    return read(out / "scores.json")


def test_a_base_that_reasons_at_length_finishes_and_is_not_called_worse(reasoner, scripted, tmp_path, capsys):
    calls = scripted(before=1500, after=3)
    scores = evaluate(reasoner, tmp_path)
    assert {sampling for _, sampling in calls} == {Sampling(**MAKERS)}
    assert (scores["before"]["exact_match"], scores["differences"]["exact_match"]["verdict"]) == (1, "no change")
    lengths = scores["reasoning"]["lengths"]
    assert lengths["before"] == {"answers": 10, "mean_tokens": 1500, "most_tokens": 1500, "cut": 0}
    assert (lengths["after"]["mean_tokens"], scores["max_new_tokens"]) == (3, 6144)
    said = "Before: the reasoning has 1,500 tokens on average"
    assert said in capsys.readouterr().out and said in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("before", "after", "verdict"), [(90, 3, "no change"), (3, 90, "worse")])
def test_reasoning_that_is_cut_is_a_tie_before_and_wrong_after(before, after, verdict, reasoner, scripted, tmp_path):
    scripted(before, after)
    limit = 40 + (before > after)  # or the base's answers would be those that the other case has cached
    scores = evaluate(reasoner, tmp_path, "--max_new_tokens", limit, "--language", "zh")
    assert {scores["differences"][name]["verdict"] for name in ("exact_match", "chrf", "stopped")} == {verdict}
    assert any("as ties" in caution for caution in scores["cautions"]) == (before > after)
    assert ("按平局计" in (tmp_path / "report.html").read_text()) == (before > after)


def test_predict_and_chat_ask_as_evaluate_does(reasoner, scripted, tmp_path, capsys):
    calls = scripted(before=1, after=1500)
    (tmp_path / "new.txt").write_text("77 late\n")
    run_script(PREDICT, reasoner, tmp_path / "new.txt", "--use_cpu", "--output", tmp_path / "out.csv")
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert row["prediction"] == "the order is 77"
    run_script(CHAT, reasoner, "--use_cpu", "--prompt", "77 late")
    assert ({sampling for _, sampling in calls}, calls[-1][0]) == ({Sampling(**MAKERS)}, 6144)
    run_script(CHAT, reasoner, "--use_cpu", "--prompt", "77 late", "--temperature", 0, "--max_new_tokens", 9)
    assert (calls[-1][0], calls[-1][1].temperature) == (9, 0)


def test_a_server_gets_as_much_of_the_sampling_as_it_takes(reasoner, tmp_path):
    bodies = []

    def reply(path, body):
        bodies.append(body)
        return (400, {"error": "Unrecognized argument: top_k"}) if "top_k" in body else completion(content="a")

    (tmp_path / "new.txt").write_text("77 late\n")
    with stand_in(reply) as address:
        flags = ["--endpoint", f"http://{address}/v1", "--endpoint_model", "m", "--output", tmp_path / "out.csv"]
        run_script(PREDICT, reasoner, tmp_path / "new.txt", *flags)
    assert bodies[-1].items() >= {"temperature": 0.7, "top_p": 0.9, "max_tokens": 6144}.items()


def test_a_model_that_learnt_from_a_reward_reasons_unasked(base, scripted, tmp_path):
    rows = support.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"{n} late", "answer": f"{n}"} for n in range(8)])
    flags = ["--reward", "final_number", "--max_new_tokens", 4, "--num_generations", 2, "--max_steps", 1]
    support.train(base, rows, tmp_path / "run", *flags, "--eval_fraction", 0.25, recipe=GRPO)
    scripted(before=700, after=3)
    scores = evaluate(tmp_path / "run", tmp_path / "out")
    assert (scores["before"]["reward"], scores["reasoning"]["sampling"]) == (1, MAKERS)


def test_rows_without_reasoning_are_not_sampled(base, scripted, tmp_path):
    run = results.finished(base, tmp_path, rows=[chat(f"{number} late", f"a {number}") for number in range(6)])
    calls = scripted(1, 1)
    assert evaluate(run, tmp_path / "out")["reasoning"] is None
    assert set(calls) == {(64, GREEDY)}


@support.needs_shared
@pytest.mark.parametrize(("name", "top_k"), [("Qwen3-32B", 20), ("DeepSeek-R1-Distill-Qwen-7B", 50)])
def test_the_makers_published_sampling_is_read(name, top_k):
    published = read(SHARED / "models" / name / "generation_config.json")
    assert Sampling.for_reasoning(published) == Sampling(0.6, top_k, 0.95)
