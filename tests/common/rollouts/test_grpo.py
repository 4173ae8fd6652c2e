"""The GRPO recipe: its loss against TRL's, its ranks, its resuming, its plan, and that it learns."""

import functools
import runpy
import shutil

import pytest
import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model_state_dict

from ascend_recipes.answers.rollouts import log
from tests.common.rollouts import runs
from tests.common.rollouts.runs import RATE, SGD, SHORT, metrics, train
from tests.helpers import ascend, proof, results, support, tiny, warm
from tests.helpers.reference import TRL_THREE_STEPS, assert_close
from tests.helpers.support import GRPO, recipe_flags
from tests.helpers.tracing import LiveBytes

ROWS = 3
THREE_STEPS = [*SGD, *SHORT, "--eval_fraction", 0, "--num_train_epochs", 3, "--save_strategy", "no"]
LOGGED = ["loss", "reward", "reward_std", "frac_reward_zero_std", "rewards/checksum/mean"]
LOGGED += [f"completions/{name}" for name in ("mean_length", "max_length", "clipped_ratio")]


def assert_trl_agrees(run, model, start, **settings):
    """Train TRL on the run's own rollouts. It gets the prompts as text, and computes their rewards by itself."""
    import trl

    drawn, tokenizer = runs.rollouts(run), tiny.tokenizer()
    checksum = runpy.run_path(run.parent / "mine.py")["checksum"]

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            lines = {prompt: iter(group) for prompt, group in drawn[self.state.global_step + 1].items()}
            return [next(lines[tuple(ids)])["completion_ids"] for ids in prompt_ids], None, None

    @functools.wraps(checksum)
    def on_the_question(question, completion_ids, **_):
        return checksum(question, completion_ids)

    ask = functools.partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
    rows = [{"prompt": ask(support.chat(r["prompt"])["messages"]), "question": r["prompt"]} for r in runs.prompts(ROWS)]
    args = trl.GRPOConfig(
        output_dir=str(run.parent / "trl"),
        per_device_train_batch_size=4 * ROWS,
        num_generations=4,
        learning_rate=RATE,
        **TRL_THREE_STEPS,
        **settings,
    )
    tuned = PeftModel.from_pretrained(proof.stock_model(model), start, is_trainable=True)
    trainer = Replaying(tuned, on_the_question, args, Dataset.from_list(rows), processing_class=tokenizer)
    trainer.train()
    for ours, theirs in zip(metrics(run), trainer.state.log_history[:3], strict=True):
        names = [*LOGGED, "kl"] if settings.get("beta") else LOGGED
        assert {name: ours[name] for name in names} == pytest.approx({n: theirs[n] for n in names}, rel=1e-4, abs=1e-6)
    assert any(0 < line["completions/clipped_ratio"] < 1 for line in metrics(run))
    assert not settings.get("beta") or max(line["kl"] for line in metrics(run)) > 1e-3
    before, weights = support.adapter(start), (support.adapter(run), get_peft_model_state_dict(tuned))
    assert_close(*({name: one[name] - before[name] for name in before} for one in weights))


AGAINST_TRL = {
    "plain GRPO": ([], {}),
    "KL, in pieces": (
        ["--beta", 0.5, "--temperature", 0.7, "--micro_batch_tokens", 9],
        {"beta": 0.5, "temperature": 0.7},
    ),
    "masked, stock": (
        ["--mask_truncated", "true", "--beta", 0.5, "--plain"],
        {"mask_truncated_completions": True, "beta": 0.5},
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("flags", "settings"), AGAINST_TRL.values(), ids=AGAINST_TRL)
def test_losses_metrics_and_updates_equal_trls(flags, settings, model, start, tmp_path):
    rows, mine = runs.files(tmp_path, runs.prompts(ROWS))
    train(model, rows, tmp_path / "out", *THREE_STEPS, "--adapter", start, "--reward", f"{mine}checksum", *flags)
    assert_trl_agrees(tmp_path / "out", model, start, **settings)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("beta", [0, 0.5])
def test_two_ranks_draw_one_ranks_rollouts_and_equal_trl(beta, model, start, tmp_path):
    rows, mine = runs.files(tmp_path, runs.prompts(ROWS))
    flags = [
        *THREE_STEPS,
        "--adapter",
        start,
        "--reward",
        f"{mine}checksum",
        "--beta",
        beta,
        "--micro_batch_tokens",
        30,
    ]
    train(model, rows, tmp_path / "one", *flags)
    ended = support.launch(
        recipe_flags(model, rows, tmp_path / "two", *flags), recipe=GRPO, NPROC="2", **warm.variables()
    )
    assert ended.returncode == 0, ended.stderr
    assert runs.rollouts(tmp_path / "two") == runs.rollouts(tmp_path / "one")
    assert_trl_agrees(tmp_path / "two", model, start, beta=beta)


@pytest.mark.slow
def test_two_ranks_survive_a_step_with_nothing_to_train_and_save_when_one_ranks_reward_fails(model, tmp_path):
    rows, mine = runs.files(tmp_path, runs.prompts(5))
    (tmp_path / "mine.py").write_text(
        "import os\ndef failing(completions, trainer_state):\n"
        "    assert trainer_state.global_step < 3 or os.environ['RANK'] == '0'\n    return [0] * len(completions)\n"
    )
    flags = [*SHORT, "--reward", f"{mine}failing", "--eval_fraction", 0, "--gradient_accumulation_steps", 1]
    argv = recipe_flags(model, rows, tmp_path / "out", *flags, "--max_steps", 9, "--save_steps", 100)
    ended = support.launch(argv, recipe=GRPO, NPROC="2", **warm.variables())
    assert "The reward failing raised AssertionError" in ended.stderr and "Traceback" not in ended.stderr
    assert (tmp_path / "out/checkpoint-3/complete.json").exists()


@pytest.mark.slow
@pytest.mark.simulated_npu
def test_on_two_simulated_npus_in_4_bits(tmp_path):
    model = runs.stopping_model(tmp_path / "model", **tiny.IN_WHOLE_BLOCKS)
    rows, mine = runs.files(tmp_path, runs.prompts(5))
    flags = ["--num_generations", 4, "--max_new_tokens", 3, "--reward", f"{mine}low_ids", "--quantize", "nf4"]
    flags += ["--beta", 0.1, "--max_steps", 2, "--learning_rate", 1e-2, "--eval_fraction", 0.2, "--eval_steps", 100]
    run = ascend.train_on_npu(model, rows, tmp_path, *flags, recipe=GRPO, cards=2)
    first, second = metrics(run.folder)
    assert {*ascend.FUSED[:2], "npu_nf4"} <= set(run.summary["fast_paths"])
    assert first["kl"] < 1e-4 < second["kl"] and first["grad_norm"] > 0
    assert len(support.read_jsonl(run.folder / "rollouts.jsonl")) == 2 * 4 * 4


def test_groups_with_equal_rewards_cost_no_pass_and_are_named_once(model, tmp_path, capsys):
    rows, mine = runs.files(tmp_path, runs.prompts(8))
    flags = ["--num_generations", 3, "--max_new_tokens", 1, "--max_steps", 3, "--eval_fraction", 0]
    summary = train(model, rows, tmp_path / "out", *flags, "--reward", f"{mine}constant")
    assert (summary["computed_tokens"], summary["generated_tokens"], summary["samples"]) == (0, 72, 24)
    assert not any(weight.any() for name, weight in support.adapter(tmp_path / "out").items() if "lora_B" in name)
    said = capsys.readouterr().err
    assert said.count("all answers have equal rewards") == said.count("are cut off at 1 tokens") == 1
    assert "Warning at step 2: in 100% of the groups" in said


@pytest.mark.parametrize(
    "flags",
    [
        ["--lora_variant", "dora", "--recompute", "all", "--patience", 5],
        ["--add_tokens", "<sku>", "--dtype", "bf16", "--logging_steps", 2],
    ],
    ids=["dora", "tokens"],
)
def test_loras_other_flags_keep_their_reference(flags, model, tmp_path):
    rows, mine = runs.files(tmp_path, runs.prompts(4))
    flags = [*flags, *SHORT, "--reward", f"{mine}low_ids", "--beta", 0.1, "--max_steps", 2, "--learning_rate", 0.02]
    summary = train(model, rows, tmp_path / "out", *flags, "--eval_fraction", 0.25)
    assert metrics(tmp_path / "out")[-1]["kl"] > 1e-3 and len(summary["evaluations"]) >= 3
    assert summary["forward_only_tokens"] >= summary["computed_tokens"] > 0


def test_a_groups_prompt_is_computed_once(model, tmp_path):
    rows, mine = runs.files(tmp_path, runs.prompts(2))
    summary = train(model, rows, tmp_path / "out", *THREE_STEPS, "--max_steps", 1, "--reward", f"{mine}checksum")
    lines = [line for line in support.read_jsonl(tmp_path / "out/rollouts.jsonl") if line["advantage"]]
    sequences = [line["prompt_ids"] + line["completion_ids"] for line in lines]
    prefixes = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids))}
    assert lines and summary["computed_tokens"] == len(prefixes)


def test_a_resumed_run_is_exact_and_keeps_its_reference(model, start, tmp_path):
    rows, mine = runs.files(tmp_path, runs.prompts(8))
    start = shutil.copytree(start, tmp_path / "start")
    flags = [*SHORT, "--reward", f"{mine}checksum", "--adapter", start, "--beta", 0.2, "--learning_rate", 0.01]
    flags += ["--gradient_accumulation_steps", 3, "--max_steps", 4, "--save_steps", 1, "--save_total_limit", 9]
    flags += ["--eval_fraction", 0.25, "--eval_steps", 100, "--lora_dropout", 0.1]
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    train(model, rows, whole, *flags)
    shutil.copytree(whole, cut, ignore=shutil.ignore_patterns("checkpoint-[234]", "summary.json"))
    train(model, rows, cut, *flags)
    torch.testing.assert_close(support.adapter(cut), support.adapter(whole), rtol=0, atol=0)
    assert (cut / log.FILE).read_bytes() == (whole / log.FILE).read_bytes()

    longer = [*flags, "--max_steps", 9]
    assert "another temperature" in runs.refusal(model, rows, cut, *longer, "--temperature", 0.5)
    assert "another reward" in runs.refusal(model, rows, cut, *longer, "--reward", "stopped")
    shutil.copyfile(whole / "adapter_model.safetensors", start / "adapter_model.safetensors")
    assert "another reference" in runs.refusal(model, rows, cut, *longer)


def test_a_failed_evaluation_is_made_up_for_and_one_without_rewards_ends_nothing(model, tmp_path, capsys):
    rows, mine = runs.files(tmp_path, runs.prompts(5))
    source = """def mended(completions, trainer_state):
    if len(completions) > 1:
        return list(range(len(completions)))
    return [[0.5, {}, None][2 * trainer_state.global_step // trainer_state.max_steps]]
"""
    flags = [*SHORT, "--reward", f"{mine}mended", "--max_steps", 2, "--eval_steps", 1, "--eval_fraction", 0.2]
    (tmp_path / "mine.py").write_text(source.format("'wrong'"))
    assert "the same command goes on" in runs.refusal(model, rows, tmp_path / "out", *flags)
    (tmp_path / "mine.py").write_text(source.format(0.75))
    summary = train(model, rows, tmp_path / "out", *flags)
    assert [(one["step"], one["reward"]) for one in summary["evaluations"]] == [(1, 0.75), (2, None)]
    assert [line["eval_reward"] for line in metrics(tmp_path / "out")] == [0.75, None]
    assert "no reward applies to any held-out answer" in capsys.readouterr().err
    support.run_script(results.EVALUATE, tmp_path / "out")  # as at the last step
    assert results.read(tmp_path / "out/evaluation/scores.json")["after"]["reward"] is None


def test_an_unfinished_line_of_rollouts_is_cut(tmp_path):
    (tmp_path / log.FILE).write_text('{"step": 1}\n{"step": 2}\n{"step": 2, "rew')
    log.forget_after(tmp_path, 2)
    assert (tmp_path / log.FILE).read_text() == '{"step": 1}\n{"step": 2}\n'


def test_a_tiny_model_learns_and_the_evaluation_says_so(model_folder, tmp_path, capsys):
    rows, mine = runs.files(tmp_path, runs.prompts(56))
    run, flags = tmp_path / "out", ["--reward", f"{mine}low_ids", "--max_new_tokens", 4, "--learning_rate", 0.02]
    flags += ["--max_steps", 12, "--eval_fraction", 0.5, "--eval_steps", 6, "--save_steps", 6]
    summary = train(model_folder, rows, run, *flags, "--load_best_model_at_end", extras=True)
    assert (run / "rewards.png").stat().st_size and summary["eval_loss_after"] is None

    support.run_script(results.EVALUATE, run)
    scores = results.read(run / "evaluation/scores.json")
    assert scores["differences"]["reward"]["interval"][0] > 0 and scores["verdict"] == "better"
    assert scores["judged_by"] == ["reward", "stopped"]
    assert f"better ({scores['differences']['reward']['interval'][0]:+.3f} to " in capsys.readouterr().out
    tokenizer, tuned = tiny.tokenizer(), results.stock(run)
    shares = []
    for row in support.read_jsonl(run / "heldout.jsonl"):
        ids = torch.tensor([results.prompt_ids(tokenizer, row["messages"])])
        written = tuned.generate(input_ids=ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]
        shares.append((written < 256).float().mean().item())
    assert scores["after"]["reward"] == summary["evaluations"][-1]["reward"] == pytest.approx(sum(shares) / 28)
    assert scores["before"]["reward"] == summary["evaluations"][0]["reward"]
    low, high = scores["intervals"]["after"]["reward"]
    assert low <= scores["after"]["reward"] <= high

    (tmp_path / "mine.py").rename(tmp_path / "moved.py")
    assert "mine.py is not there" in support.refusal(results.EVALUATE, run)
    support.run_script(results.MERGE, run, tmp_path / "merged", "--dtype", "fp32")
    support.run_script(
        results.EVALUATE,
        tmp_path / "merged",
        "--data",
        run / "heldout.jsonl",
        "--against",
        "none",
        "--reward",
        tmp_path / "moved.py:low_ids",
    )
    assert results.read(tmp_path / "merged/evaluation/scores.json")["after"]["reward"] == scores["after"]["reward"]


def test_a_supervised_runs_sheet_serves_with_its_own_score(labeller, tmp_path, capsys):
    settings = results.read(labeller / "summary.json")["settings"]
    flags = ["--adapter", labeller, "--max_steps", 1, "--max_new_tokens", 8, "--eval_fraction", 0.2]
    summary = train(settings["model"], settings["data"][0], tmp_path / "out", *flags)
    assert summary["settings"]["reward"] == ["accuracy"]
    earlier, now = (
        {row["messages"][1]["content"] for row in support.read_jsonl(run / "heldout.jsonl")}
        for run in (labeller, tmp_path / "out")
    )
    assert len(now) == 12 and now < earlier
    support.run_script(results.EVALUATE, tmp_path / "out", "--language", "zh")
    scores = results.read(tmp_path / "out/evaluation/scores.json")
    assert scores["after"]["reward"] == scores["after"]["accuracy"] == summary["evaluations"][-1]["reward"] > 0.5
    assert "奖励函数给每个回答的平均得分" in (tmp_path / "out/evaluation/report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--num_generations", 1], "at least 2"),
        (["--temperature", 0], "at least 0.01"),
        (["--metric_for_best_model", "loss"], "judges its checkpoints by their reward"),
        (["--max_new_tokens", 40_000], "this model reads 32,768"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, said, model, tmp_path):
    rows, _ = runs.files(tmp_path, runs.prompts(3))
    assert said in runs.refusal(model, rows, tmp_path / "out", "--reward", "stopped", *flags)
    assert not (tmp_path / "out").exists()


def planned(model, rows, out, *flags):
    with pytest.raises(SystemExit):
        support.run_script(GRPO / "train.py", *recipe_flags(model, rows, out, "--plan", *flags))
    return results.read(out / "plan.json")


@pytest.mark.parametrize(("piece", "head", "largest"), [(2048, 8, "activations"), (32, 64, "generation")])
def test_the_plan_holds_the_live_tensors_of_a_run(piece, head, largest, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "head_dim": head}
    model = tiny.save_model(tmp_path / "model", **sizes, num_key_value_heads=4)
    rows, mine = runs.files(tmp_path, [{"prompt": f"{number}" + " late" * 60} for number in range(2)])
    flags = ["--reward", f"{mine}low_ids", "--max_new_tokens", 12, "--micro_batch_tokens", piece]
    flags += ["--eval_fraction", 0, "--max_steps", 1, "--save_strategy", "no", "--num_generations", 16]
    plan = planned(model, rows, tmp_path / "plan", *flags)
    with LiveBytes(views_count=False) as live:
        train(model, rows, tmp_path / "out", *flags)
    assert max(("activations", "generation"), key=plan["parts"].get) == largest
    assert 0.9 * live.peak < plan["peak_bytes"] < 1.6 * live.peak


def test_a_plan_that_does_not_fit_names_the_rollouts_flags_and_a_trial_ends_at_full_length(model, tmp_path, capsys):
    rows, mine = runs.files(tmp_path, runs.prompts(4))
    flags = ["--reward", f"{mine}constant", "--eval_fraction", 0]
    huge = ["--chip", "Ascend910B4", "--num_generations", 9999, "--max_new_tokens", 30_000]
    assert not planned(model, rows, tmp_path / "out", *flags, *huge)["fits"]
    assert "A lower --max_new_tokens or --num_generations" in capsys.readouterr().out
    support.run_script(GRPO / "train.py", *recipe_flags(model, rows, tmp_path / "trial", *flags, *SHORT, "--trial"))
    assert "This was a trial" in capsys.readouterr().out and not (tmp_path / "trial").exists()
