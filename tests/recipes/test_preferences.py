"""The preference recipe: its losses against TRL's, its reference, its ranks, its refusals and its evaluation."""

import functools
import json
import math
import shutil

import pytest
import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model_state_dict
from sklearn.metrics import roc_auc_score

from ascend_recipes.runs.folder import rewards
from tests.helpers import ascend, proof, results, support, tiny, warm
from tests.helpers.reference import TRL_THREE_STEPS, assert_close, stock_loss, stock_sequences, with_lora
from tests.helpers.support import DPO, RECIPE, pairs, ratings, recipe_flags, refusal, write_jsonl

ROWS, RATE = 6, 0.02
SGD = ["--optim", "sgd", "--learning_rate", RATE, "--lr_scheduler_type", "constant", "--max_grad_norm", 0]
SGD += ["--report_to", "none"]
THREE_STEPS = [*SGD, "--eval_fraction", 0, "--num_train_epochs", 3, "--save_strategy", "no"]


def train(model, rows, out, *flags, **options):
    return support.train(model, rows, out, *flags, recipe=DPO, **options)


def metrics(run):
    return support.read_jsonl(run / "metrics.jsonl")


@pytest.fixture(scope="module")
def start(model_folder, tmp_path_factory):
    """An adapter that is far from the base, as after supervised tuning."""
    folder = tmp_path_factory.mktemp("start")
    with_lora(proof.stock_model(model_folder)).save_pretrained(folder)
    return folder


def trl_trainer(method, settings):
    """TRL's trainer and its arguments, for the loss that `method` names here."""
    import trl
    from trl.experimental import cpo, orpo

    class OrpoWithThePapersSupervisedTerm(orpo.ORPOTrainer):
        def concatenated_forward(self, model, batch):
            chosen, *others, _with_the_prompt = super().concatenated_forward(model, batch)
            return chosen, *others, -chosen.mean()

    kind, config = {
        "dpo": (trl.DPOTrainer, trl.DPOConfig),
        "kto": (trl.KTOTrainer, trl.KTOConfig),
        "simpo": (cpo.CPOTrainer, cpo.CPOConfig),
        "orpo": (OrpoWithThePapersSupervisedTerm, orpo.ORPOConfig),
    }[method]
    return kind, functools.partial(config, **settings)


def three_steps_of_trl(method, settings, rows, model_folder, start, tokenizer, folder):
    """As text, so that TRL does not train the newline that follows the end of a turn."""
    kind, config = trl_trainer(method, settings)
    ask = functools.partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
    dataset = Dataset.from_list([row | {"prompt": ask(support.chat(row["prompt"])["messages"])} for row in rows])
    args = config(
        output_dir=str(folder),
        per_device_train_batch_size=len(rows),
        learning_rate=RATE,
        **TRL_THREE_STEPS,
    )
    model = PeftModel.from_pretrained(proof.stock_model(model_folder), start, is_trainable=True)
    trainer = kind(model=model, args=args, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()
    return trainer.state.log_history[:3], get_peft_model_state_dict(model)


AGAINST_TRL = {
    "dpo": ("dpo", pairs(ROWS), ["--sft_weight", 0, "--beta", 0.2], {"beta": 0.2}),
    # TRL averages its supervised term over a batch's tokens, and we over its pairs. With one pair, that is the same.
    "dpo and sft": (
        "dpo",
        pairs(1),
        ["--sft_weight", 0.5],
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
    ),
    "simpo": (
        "simpo",
        pairs(ROWS),
        ["--sft_weight", 0],
        {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2, "simpo_gamma": 1},
    ),
    "orpo": ("orpo", pairs(ROWS), [], {}),
    "kto": ("kto", ratings(ROWS), ["--desirable_weight", 1.5], {"desirable_weight": 1.5}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("method", "rows", "flags", "settings"), AGAINST_TRL.values(), ids=AGAINST_TRL)
def test_losses_metrics_and_updates_equal_trls(
    method, rows, flags, settings, model_folder, start, tmp_path, monkeypatch
):
    monkeypatch.setattr(Dataset, "shuffle", lambda self, **_: self)  # KTO's wrong answers depend on the rows' order
    tokenizer = tiny.tokenizer()
    logged, tuned = three_steps_of_trl(method, settings, rows, model_folder, start, tokenizer, tmp_path / "trl")
    data, out = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out"
    train(model_folder, data, out, *THREE_STEPS, "--adapter", start, "--method", method, *flags)
    for ours, theirs in zip(metrics(out), logged, strict=True):
        names = [name for name in theirs if name.startswith(("loss", "rewards/", "logps/", "kl", "log_odds"))]
        if method == "dpo" and ours["step"] == 1:
            names.remove("rewards/accuracies")  # every margin is zero, or rounding
        assert {name: ours[name] for name in names} == pytest.approx({n: theirs[n] for n in names}, rel=1e-4, abs=2e-5)
    assert method != "kto" or logged[-1]["kl"] > 0
    before, after = support.adapter(start), support.adapter(out)
    assert_close(*({name: one[name] - before[name] for name in before} for one in (after, tuned)))


@pytest.mark.parametrize(("make", "method", "first"), [(pairs, "dpo", math.log(2)), (ratings, "kto", 0.5)])
def test_from_a_fresh_adapter_auto_chooses_and_the_first_loss_is_the_references(
    make, method, first, model_folder, tmp_path
):
    rows = write_jsonl(tmp_path / "rows.jsonl", make(ROWS))
    flags = ["--sft_weight", 0, "--max_steps", 1, "--eval_fraction", 0.2]
    unweighted = ["--desirable_weight", 1] if method == "kto" else []
    summary = train(model_folder, rows, tmp_path / "out", *flags, *unweighted)
    assert summary["settings"]["method"] == method
    assert (support.losses(tmp_path / "out")[0], summary["eval_loss_before"]) == pytest.approx((first, first), abs=1e-5)
    assert summary["forward_only_tokens"] >= summary["computed_tokens"]


def several_turns(kind):
    """Under Qwen3's template, a chosen answer with a second question in it is two sequences."""
    if kind == "kto":
        return ratings(12)
    as_turns = [
        {side: support.chat(p["prompt"], p[side])["messages"] for side in ("chosen", "rejected")} for p in pairs(12)
    ]
    for row in as_turns[::3]:
        row["chosen"] += support.chat("where", "late")["messages"]
    return as_turns


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """`one_process(method)`: nine rows in steps of four, so that the last step leaves a second rank with none."""
    model = tiny.save_model(tmp_path_factory.mktemp("qwen3"), "qwen3", "qwen3")

    @functools.cache
    def run(method):
        folder = tmp_path_factory.mktemp(method)
        rows = write_jsonl(folder / "rows.jsonl", several_turns(method))
        flags = [*SGD, "--learning_rate", 0.3, "--eval_fraction", 0.25, "--method", method, "--num_train_epochs", 2]
        flags += ["--eval_steps", 3, "--save_steps", 2, "--save_total_limit", 3, "--gradient_accumulation_steps", 4]
        train(model, rows, folder / "out", *flags)
        return model, rows, flags, folder / "out"

    return run


def assert_same_run(got, want):
    for one, other in zip(metrics(got), metrics(want), strict=True):
        names = [name for name in other if name.startswith(("loss", "logps/", "kl", "eval_"))]
        assert {name: one[name] for name in names} == pytest.approx({n: other[n] for n in names}, rel=1e-4, abs=1e-4)
    first, second = (results.read(run / "summary.json")["eval_loss_after"] for run in (got, want))
    assert first == pytest.approx(second, rel=1e-4)
    assert_close(support.adapter(got), support.adapter(want))


@pytest.mark.parametrize(("method", "other"), [("dpo", "--micro_batch_tokens=9"), ("kto", "--plain")])
def test_pieces_shorter_than_a_row_and_the_plain_path_change_nothing(method, other, one_process, tmp_path):
    model, rows, flags, out = one_process(method)
    train(model, rows, tmp_path, *flags, other)
    assert_same_run(tmp_path, out)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "config"), [("dpo", "none"), ("kto", "zero3"), ("simpo", "zero2")])
def test_two_ranks_and_small_pieces_give_one_ranks_losses(method, config, one_process, tmp_path):
    model, rows, flags, out = one_process(method)
    flags = [*flags, "--gradient_accumulation_steps", 2, "--micro_batch_tokens", 30, "--deepspeed", config]
    ended = support.launch(recipe_flags(model, rows, tmp_path, *flags), recipe=DPO, NPROC="2", **warm.variables())
    assert ended.returncode == 0, ended.stderr
    assert_same_run(tmp_path, out)


@pytest.mark.slow
@pytest.mark.simulated_npu
@pytest.mark.parametrize(("make", "flags"), [(pairs, ["--quantize", "nf4"]), (ratings, ["--desirable_weight", 1])])
def test_on_the_simulated_npu(make, flags, tmp_path):
    model = tiny.save_model(tmp_path / "model", **tiny.IN_WHOLE_BLOCKS)
    rows = write_jsonl(tmp_path / "rows.jsonl", make(8))
    flags = [*flags, "--eval_fraction", 0.25, "--num_train_epochs", 4, "--learning_rate", 5e-3, "--sft_weight", 0]
    run = ascend.train_on_npu(model, rows, tmp_path, *flags, "--eval_steps", 100, recipe=DPO)
    losses = support.losses(run.folder)
    assert set(ascend.FUSED[:2]) <= set(run.summary["fast_paths"])
    assert losses[0] == pytest.approx(math.log(2) if make is pairs else 0.5, abs=0.02)  # in bf16
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_a_resumed_run_is_exact_and_scores_no_reference_again(method, one_process, tmp_path):
    model, rows, flags, out = one_process(method)
    alone = shutil.copytree(out / "checkpoint-2", tmp_path / "elsewhere/checkpoint-2")
    resumed = train(model, rows, tmp_path / "out", *flags, "--resume_from_checkpoint", alone)
    assert support.losses(tmp_path / "out") == support.losses(out)
    torch.testing.assert_close(support.adapter(tmp_path / "out"), support.adapter(out), rtol=0, atol=0)
    whole = results.read(out / "summary.json")
    assert [resumed[key] for key in ("forward_only_tokens", "eval_loss_after")] == [
        whole[key] for key in ("forward_only_tokens", "eval_loss_after")
    ]


def test_no_other_loss_resumes_a_checkpoint(one_process, tmp_path):
    model, rows, flags, out = one_process("dpo")
    longer = recipe_flags(model, rows, out, *flags, "--max_steps", 99)
    assert "another beta" in refusal(DPO / "train.py", *longer, "--beta", 0.3)
    assert "objective" in refusal(DPO / "train.py", *longer, "--method", "orpo")
    supervised = [word for word in longer if word not in ("--method", "dpo")]
    assert "objective" in refusal(RECIPE / "train.py", *supervised)
    support.train(model, rows, tmp_path, "--max_steps", 1)
    assert "objective" in refusal(DPO / "train.py", *recipe_flags(model, rows, tmp_path, "--max_steps", 2))


def test_the_plan_and_the_trial(one_process, tmp_path, capsys):
    model, rows, *_ = one_process("kto")
    with pytest.raises(SystemExit, match="0"):
        support.run_script(DPO / "train.py", *recipe_flags(model, rows, tmp_path, "--plan"))
    support.run_script(DPO / "train.py", *recipe_flags(model, rows, tmp_path, "--trial"))
    assert results.read(tmp_path / "plan.json")["fits"]
    assert "This was a trial" in capsys.readouterr().out


GOOD, BAD = ([row for row in ratings(6) if row["label"] is label] for label in (True, False))


@pytest.mark.parametrize(
    ("rows", "flags", "said"),
    [
        (support.conversations(3), [], "holds no preferences"),
        ([{"q": "a", "better": "b", "worse": "c"}], [], "prompt=NAME,chosen=NAME,rejected=NAME"),
        (pairs(3), ["--method", "kto"], "Use dpo, simpo or orpo"),
        (ratings(3), ["--method", "SimPO"], "Use --method kto"),
        (GOOD, [], "rated as good, and KTO needs both"),
        (BAD, [], "rated as bad, and KTO needs both"),
        (GOOD + pairs(1), [], "mixes pairs with rated answers"),
        (pairs(3), ["--simpo_gamma", 2], "no effect on dpo"),
    ],
)
def test_what_is_refused_before_any_download(rows, flags, said, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    assert said in refusal(DPO / "train.py", *recipe_flags("no/such-model", data, tmp_path / "out", *flags))


def test_heldout_rows_of_the_other_kind_are_refused(model_folder, tmp_path):
    data, held = (write_jsonl(tmp_path / f"{make.__name__}.jsonl", make(3)) for make in (pairs, ratings))
    assert "another kind" in refusal(DPO / "train.py", *recipe_flags(model_folder, data, tmp_path, "--eval_data", held))


@pytest.mark.parametrize(
    ("good", "bad", "flags", "weights"),
    [
        (19, 1, [], (0.0527, 1)),
        (2, 3, [], (1, 0.666)),
        (4, 3, [], (1, 1)),
        (19, 1, ["--desirable_weight", 2], (2, 1)),
    ],
)
def test_kto_evens_out_the_ratings_unless_it_is_given_weights(
    good, bad, flags, weights, model_folder, tmp_path, capsys
):
    rows = [row | {"label": number < good} for number, row in enumerate(ratings(good + bad))]
    data, flags = write_jsonl(tmp_path / "rows.jsonl", rows), ["--plan", "--eval_fraction", 0, *flags]
    with pytest.raises(SystemExit):
        support.run_script(DPO / "train.py", *recipe_flags(model_folder, data, tmp_path / "out", *flags))
    said = capsys.readouterr().err
    assert f"{good} good, with a weight of {weights[0]} each, and {bad} bad, with {weights[1]}." in said
    if "--desirable_weight" in flags:
        assert "mostly learn from one kind" in said
    else:
        assert 1 <= good * weights[0] / (bad * weights[1]) <= 4 / 3 and "one kind" not in said


def test_ktos_loss_has_the_weights_that_it_worked_out(model_folder, tmp_path):
    data, out = write_jsonl(tmp_path / "rows.jsonl", GOOD + BAD[:1]), tmp_path / "out"
    summary = train(model_folder, data, out, "--eval_fraction", 0, "--max_steps", 1, "--gradient_accumulation_steps", 5)
    assert (summary["settings"]["desirable_weight"], summary["settings"]["undesirable_weight"]) == (0.25, 1)
    assert support.losses(out)[0] == pytest.approx(0.5 * (4 * 0.25 + 1) / 5, abs=1e-5)


def test_a_resumed_kto_run_keeps_the_weights_that_it_began_with(model_folder, tmp_path):
    data, out = write_jsonl(tmp_path / "rows.jsonl", GOOD + BAD[:1]), tmp_path / "out"
    flags = ["--eval_fraction", 0, "--save_steps", 1]
    train(model_folder, data, out, *flags, "--max_steps", 1, "--desirable_weight", 1)
    assert train(model_folder, data, out, *flags, "--max_steps", 2)["settings"]["desirable_weight"] == 1


@pytest.mark.parametrize(
    ("history", "fall"),
    [
        ([{"logps/chosen": -50.0, "ref_logps/chosen": -40.0}] * 4, (-40, -50)),
        ([{"logps/chosen": -90.0 - step, "ref_logps/chosen": -90.0} for step in range(9)], None),
        ([{"eval_logps/chosen": -2.0}, {"logps/chosen": -1.0}, {"eval_logps/chosen": -2.5}], (-2, -2.5)),
        ([{"logps/chosen": -1.0}] * 4 + [{"logps/chosen": -2.0}] * 4, (-1, -2)),
        ([{"logps/chosen": -1.0}] * 4 + [{"logps/chosen": -1.3}] * 4, None),
        ([{"logps/chosen": math.nan, "ref_logps/chosen": -40.0}], None),
        ([{"loss": 0.5}], None),
    ],
)
def test_a_fall_of_the_chosen_answers(history, fall):
    assert rewards.fall_of_the_preferred([{"step": step, **entry} for step, entry in enumerate(history)]) == fall


def test_a_collapsing_run_says_so_once(model_folder, tmp_path, capsys):
    """Once a model has learnt the chosen answers, rejected ones that begin alike drag them down."""
    rows = [row | {"rejected": row["chosen"] + " late" * 9} for row in pairs(6)]
    data, flags = write_jsonl(tmp_path / "rows.jsonl", rows), ["--eval_fraction", 0, "--save_strategy", "no"]
    support.train(model_folder, data, tmp_path / "first", *flags, "--learning_rate", 0.02, "--max_steps", 15)
    flags += ["--adapter", tmp_path / "first", "--sft_weight", 0, "--learning_rate", 0.05, "--max_steps", 6]
    train(model_folder, data, tmp_path / "out", *flags)
    assert capsys.readouterr().err.count("the chosen answers are losing probability") == 1


def mean_logprobs(model, tokenizer, records):
    with torch.no_grad():
        return [-stock_loss(model, [sequence]).item() for sequence in stock_sequences(records, tokenizer)]


def test_from_an_adapter_to_a_judged_and_merged_model(model_folder, tokenizer, start, tmp_path, capsys):
    rows, run = write_jsonl(tmp_path / "rows.jsonl", pairs(40)), tmp_path / "run"
    flags = [
        "--adapter",
        start,
        "--eval_fraction",
        0.4,
        "--learning_rate",
        1e-2,
        "--num_train_epochs",
        2,
        "--eval_steps",
        3,
    ]
    best = ["--metric_for_best_model", "preference_accuracy", "--load_best_model_at_end", "--save_steps", 3]
    summary = train(model_folder, rows, run, *flags, *best, extras=True)
    assert metrics(run)[0]["preference_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert (run / "rewards.png").stat().st_size

    support.run_script(results.EVALUATE, run, "--max_new_tokens", 4)
    scores, heldout = results.read(run / "evaluation/scores.json"), support.read_jsonl(run / "heldout.jsonl")
    chosen, rejected = (
        [{"messages": row["messages"] + row[side]} for row in heldout] for side in ("chosen", "rejected")
    )
    for name, folder, during in (("before", start, 0), ("after", run, -1)):
        model = PeftModel.from_pretrained(proof.stock_model(model_folder), folder)
        both = zip(mean_logprobs(model, tokenizer, chosen), mean_logprobs(model, tokenizer, rejected), strict=True)
        want = sum(good > bad for good, bad in both) / len(heldout)
        assert scores[name]["preference_accuracy"] == summary["evaluations"][during]["preference_accuracy"] == want
        low, high = scores["intervals"][name]["preference_accuracy"]
        assert low <= want <= high
    lengths = ([s.supervised for s in stock_sequences(side, tokenizer)] for side in (chosen, rejected))
    longer = sum((good > bad) + (good == bad) / 2 for good, bad in zip(*lengths, strict=True)) / len(heldout)
    assert scores["preferences"]["always_the_longer"] == longer
    assert scores["preferences"]["answer_characters"].keys() == {"expected", "before", "after"}
    assert f"Always preferring the longer answer gives {longer:.1%}" in capsys.readouterr().out
    assert heldout[0]["rejected"][0]["content"] in (run / "evaluation/rows.csv").read_text()

    support.run_script(results.MERGE, run, tmp_path / "merged", "--dtype", "fp32")
    merged = mean_logprobs(proof.stock_model(tmp_path / "merged"), tokenizer, chosen)
    assert merged == pytest.approx(mean_logprobs(model, tokenizer, chosen), rel=1e-4)
    support.run_script(results.PREDICT, run, rows, "--output", tmp_path / "out.jsonl", "--max_new_tokens", 4)
    first = support.read_jsonl(tmp_path / "out.jsonl")[0]
    assert first["prediction"] == results.greedy(model, tokenizer, support.chat(first["prompt"])["messages"], 4).strip()

    chats = write_jsonl(tmp_path / "chats.jsonl", support.conversations(2))
    support.run_script(results.EVALUATE, run, "--data", chats, "--max_new_tokens", 1, "--against", "none")
    assert results.read(run / "evaluation/scores.json")["preferences"] is None


def test_the_preference_accuracy_of_rated_answers_is_the_area_under_the_curve(one_process, tmp_path):
    run, rows = one_process("kto")[-1], write_jsonl(tmp_path / "new.jsonl", ratings(12, seed=1))
    support.run_script(
        results.EVALUATE, run, "--data", rows, "--max_new_tokens", 2, "--output_dir", tmp_path / "e", "--language", "zh"
    )
    rated, scores = support.read_jsonl(rows), json.loads((tmp_path / "e/scores.json").read_text())
    chats = [support.chat(row["prompt"], row["completion"]) for row in rated]
    likelihoods = mean_logprobs(results.stock(run), tiny.tokenizer("qwen3"), chats)
    want = roc_auc_score([row["label"] for row in rated], likelihoods)
    assert scores["after"]["preference_accuracy"] == pytest.approx(want)
    assert scores["answers"] == sum(row["label"] for row in rated)
    assert "一律选较长的回答" in (tmp_path / "e/report.html").read_text()
