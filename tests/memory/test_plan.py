"""`--plan`, the check that every run makes, `--trial`, and the count of FLOPs."""

import functools
import json
import random
import re
import shlex
import shutil
from argparse import Namespace
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, Qwen2Config

from ascend_recipes.base import chips
from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import model_files
from ascend_recipes.data.batches.tree import cut
from ascend_recipes.data.samples import run_data
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import fast_path
from ascend_recipes.memory import flops
from ascend_recipes.memory.fitting import AUTO, GIB, Fitter
from ascend_recipes.memory.formulas import MemoryFormula, ModelShape, Setup
from ascend_recipes.memory.plan import Plan
from ascend_recipes.memory.workload import PassSize, Workload
from ascend_recipes.models import adapters
from ascend_recipes.runs.watching.bad_steps import Skips
from common.tokenization.encoder import Tokenization
from common.training.steps import StepBuilder
from tests.helpers import ascend, support, tiny
from tests.helpers.reference import random_step, with_lora
from tests.helpers.support import (
    FULL,
    QLORA,
    RECIPE,
    SHARED,
    ZERO_CONFIGS,
    needs_shared,
    recipe_flags,
    refusal,
    run_script,
    train,
)
from tests.helpers.tiny import SEVEN_B
from tests.listings import families
from tests.listings import fits as tables
from tests.programs import planted


@pytest.fixture(scope="module")
def long_rows(tmp_path_factory):
    rows = [{"text": f"{i} " + "late " * 9000} for i in range(10)]
    return support.write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def seven_b(tmp_path_factory):
    """With no weights, so that reading them would be an error."""
    folder = tmp_path_factory.mktemp("7b")
    tiny.tokenizer().save_pretrained(folder)
    Qwen2Config(**SEVEN_B).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def adapted_once():
    """`adapters.without_weights`, which takes most of a plan's time, with its result kept for each model and LoRA."""
    made, make = {}, adapters.without_weights

    def cached(weightless, lora, start):
        key = weightless.config.to_json_string(), str(lora), start
        return made[key] if key in made else made.setdefault(key, make(weightless, lora, start))

    return cached


@pytest.fixture
def plan(seven_b, long_rows, adapted_once, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(adapters, "without_weights", adapted_once)

    def run(*flags, recipe=RECIPE, model=seven_b, step=("--per_device_train_batch_size", 1)):
        flags = [*step, *flags]  # the rows are text, but stand for chats too
        with pytest.raises(SystemExit) as ended:
            run_script(recipe / "train.py", *recipe_flags(model, long_rows, tmp_path / "out", "--plan", *flags))
        written = json.loads((tmp_path / "out/plan.json").read_text())
        assert ended.value.code == int(not written["fits"])
        return written | {"printed": capsys.readouterr().out}

    return run


@needs_shared
@pytest.mark.parametrize(
    ("recipe", "name", "flags", "fits"),
    [
        (RECIPE, "Qwen2.5-7B-Instruct", [], True),
        (QLORA, "Qwen3-32B", ["--cards", 2], True),
        (QLORA, "Qwen3-32B", ["--cards", 2, "--quantize", "none", "--deepspeed", "zero3"], True),
        (QLORA, "Qwen3-32B", ["--cards", 2, "--quantize", "none"], True),
        (QLORA, "Qwen3-32B", ["--cards", 2, "--quantize", "none", "--deepspeed", "none"], False),
        (FULL, "Qwen2-7B-Instruct", ["--deepspeed", "ds_configs/zero2.json"], False),
    ],
)
def test_what_fits_a_910b2(recipe, name, flags, fits, plan, tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "m")  # any will do, since the rows fill --max_length
    shutil.copyfile(SHARED / "models" / name / "config.json", tmp_path / "m/config.json")
    made = plan("--chip", "Ascend910B2", *flags, recipe=recipe, model=tmp_path / "m")
    assert (made["fits"], bool(made["advice"])) == (fits, not fits)
    assert made["available_bytes"] + made["reserve_bytes"] == int(60.96 * GIB)


@pytest.mark.slow
@pytest.mark.simulated_npu
@pytest.mark.parametrize(
    ("chip", "gib", "flags"),
    [
        ("Ascend910B2", 60.96, ["--max_length", 9000]),
        ("Ascend910B4", 29.5, ["--max_length", 4096]),
        ("Ascend310P3", 21, ["--quantize", "nf4"]),
    ],
)
def test_a_plan_for_a_chip_is_the_plan_on_that_card(chip, gib, flags, plan, seven_b, long_rows, tmp_path):
    before = plan("--chip", chip, *flags)
    argv = ["--model", seven_b, "--data", long_rows, "--output_dir", tmp_path / "there", "--plan", *flags]
    argv += ["--per_device_train_batch_size", 1]
    ended = support.launch(argv, **ascend.machine(tmp_path, chip=chip), **ascend.warm_simulator())
    assert ended.returncode == 0, ended.stderr
    there = json.loads((tmp_path / "there/plan.json").read_text())
    for name in ("fits", "settings", "peak_bytes", "available_bytes", "reserve_bytes", "dtype", "device_name"):
        assert there[name] == before[name]
    assert there["available_bytes"] + there["reserve_bytes"] == int(gib * GIB)
    assert there["settings"]["recompute"] > 0  # so the decision did depend on the card's size


@pytest.mark.parametrize(
    ("name", "gib", "taken_for"),
    [
        ("Ascend910B3", 60.97, "Ascend910B3"),
        ("Ascend910_9382", 61.28, "Ascend910_9382"),
        ("Ascend310P3", 43.24, "Ascend310P3-44GB"),
        ("Ascend910B2", 30, None),  # half of a card that was divided
        ("NVIDIA A100", 60.96, None),
    ],
)
def test_a_card_is_taken_for_a_known_chip_only_if_its_memory_is_about_right(name, gib, taken_for):
    assert chips.like(name, int(gib * GIB)) == chips.ASCEND.get(taken_for)


def test_on_cuda_the_plan_counts_what_each_attention_kernel_keeps():
    def job(precision, hand):
        return replace(fitter(80).formula, workload=Workload(2048, hand), device=Device("cuda", "", precision))

    setup, one_row = requested(max_length=2048, micro_batch_tokens=8192, recompute=0), PassSize(2048, 2048, 2048)
    with_flash, without = job("bf16", one_row), job("fp16", one_row)
    assert without.layer(setup).kept - with_flash.layer(setup).kept == 2048 * 2 * (28 - 4) * 128 * 2  # repeated heads
    plain = replace(setup, plain=True)
    assert (with_flash.score_bytes(plain)[0], without.score_bytes(plain)[0]) == (0, 28 * 2048**2 * 4)
    behind_a_prefix = job("bf16", PassSize(4096, 32768, 2048, segments=16))
    assert behind_a_prefix.layer(setup).spare >= 3584 * ((4096 + 128 * 16) * 4 + 32768 * 2 * 2)


def test_advice_for_steps_in_tokens_fits_when_it_is_pasted(plan):
    flags = ["--chip", "910B4", "--recompute", "none", "--micro_batch_tokens", 4096]
    refused = plan(*flags, step=())
    assert refused["advice"]
    for way in refused["advice"]:
        assert plan(*flags, *shlex.split(way["flags"]), "--cards", way["cards"], step=())["fits"]


def test_the_parts_are_the_known_figures(plan):
    full = plan("--chip", "910b2", "--cards", 8, "--deepspeed", "zero2", recipe=FULL)
    assert sum(full["parts"][part] for part in ("weights", "gradients", "optimizer")) / GIB == pytest.approx(26.6, 0.01)
    assert plan("--chip", "910B4", "--quantize", "nf4")["parts"]["weights"] / GIB == pytest.approx(5.45 + 0.15, 0.01)
    assert full["disk_bytes"]["download"] == 2 * 7_615_616_512
    assert sum(full["disk_bytes"].values()) < 250 * GIB
    titles = ("Weights", "Gradients", "Optimizer", "Activations", "Loss", "Reserve", "Host memory", "Disk")
    assert all(title in full["printed"] for title in titles)


@pytest.mark.parametrize(
    ("recipe", "flags", "first"),
    [
        (FULL, ["--chip", "910B2", "--deepspeed", "zero2"], "--deepspeed zero2_offload"),
        (RECIPE, ["--chip", "910B4", "--recompute", "none", "--micro_batch_tokens", 4096], "--micro_batch_tokens "),
        (RECIPE, ["--chip", "910B4", "--recompute", 16, "--micro_batch_tokens", 16384], "--recompute "),
        (RECIPE, ["--chip", "310P3"], "--micro_batch_tokens "),
    ],
    ids=str,
)
def test_each_piece_of_advice_fits_when_it_is_pasted(recipe, flags, first, plan):
    refused = plan(*flags, recipe=recipe)
    assert not refused["fits"]
    assert refused["advice"][0]["flags"].startswith(first)
    for way in refused["advice"]:
        assert way["flags"] in refused["printed"]
        again = plan(*flags, *shlex.split(way["flags"]), "--cards", way["cards"], recipe=recipe)
        assert again["fits"]
        # A lower --max_length splits the rows anew, and so changes what they share.
        assert again["peak_bytes"] == pytest.approx(way["peak_bytes"], rel=0.05 * ("max_length" in way["flags"]))


@functools.cache
def shape_of_7b(lora):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen2Config(**SEVEN_B))
        return ModelShape.of(with_lora(model) if lora else model)


def fitter(gib, longest=2048, host=None, lora=True):
    job = MemoryFormula(
        shape_of_7b(lora),
        Workload(longest, PassSize(*[8 * longest] * 3)),
        Device("npu", "", "bf16"),
        zero_configs=ZERO_CONFIGS,
    )
    return Fitter(job, gib * GIB, host and host * GIB)


def requested(**changes):
    return replace(Setup(1, None, "none", False, 8192, AUTO, AUTO), **changes)


def test_auto_recomputes_no_more_layers_than_the_card_needs():
    counts = []
    for gib in (28, 40, 52, 96):
        chooser = fitter(gib, 8192)
        chosen = chooser.resolve(requested())
        assert chooser.fits(chosen)
        assert not chosen.recompute or not chooser.fits(replace(chosen, recompute=chosen.recompute - 1))
        counts.append(chosen.recompute)
    assert counts[0] > counts[1] > counts[2] > counts[3] == 0


def test_a_trunk_is_held_only_by_one_process_with_room_to_spare():
    def held(gib, **changes):
        return fitter(gib, 3000).resolve(requested(micro_batch_tokens=2048, **changes)).held_tokens

    assert held(64) == 3000 - 1 - 2048
    assert [held(36), held(64, cards=2), held(64, recompute=1), held(64, deepspeed="zero2")] == [0] * 4


def test_the_piece_grows_only_into_spare_room_and_only_if_it_was_left_open():
    def piece(gib, **changes):
        return fitter(gib).resolve(requested(max_length=2048, **changes)).micro_batch_tokens

    assert [piece(gib) for gib in (24, 32, 64, 200)] == [2048, 2048, 4096, 8192]
    assert (piece(200, micro_batch_tokens=300), piece(200, recompute=28), piece(200, plain=True)) == (300, 2048, 2048)


@pytest.mark.parametrize(
    ("cards", "card_gib", "host_gib", "chosen"),
    [
        (8, 64, 512, "zero2"),
        (4, 64, 512, "zero2"),
        (2, 64, 512, "zero2_offload"),
        (1, 64, 192, "zero2_offload"),
        (8, 32, 512, "zero3"),
        (1, 16, 256, "zero3_offload"),
        (1, 64, 96, None),
    ],
)
def test_full_tuning_takes_the_lightest_config_that_fits(cards, card_gib, host_gib, chosen):
    chooser = fitter(card_gib, host=host_gib, lora=False)
    setup = chooser.resolve(requested(cards=cards, deepspeed="auto", max_length=2048))
    assert (setup.deepspeed if chooser.fits(setup) else None) == chosen


@pytest.mark.parametrize("seed", range(20))
def test_the_largest_pass_covers_every_piece_of_a_step(seed):
    rng = random.Random(seed)
    sequences, limit = random_step(rng), rng.choice([16, 64, 200, 2048])
    planned, pieces = (
        Workload.of([[sequences]], max(map(len, sequences))).largest_pass(limit, 2048),
        cut(sequences, limit),
    )
    assert max(len(piece.input_ids) for piece in pieces) <= planned.computed <= limit
    assert max(piece.stored for piece in pieces) <= planned.trunk


@needs_shared
@pytest.mark.parametrize(
    ("recipe", "model", "chip", "tokens"),
    [
        (RECIPE, "Qwen2.5-7B-Instruct", "910B4", 32768),
        (RECIPE, "Qwen2.5-7B-Instruct", "910B2", 131072),
        (QLORA, "Qwen3-32B", "910B2", 32768),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_long_sample_fits_one_card(recipe, model, chip, tokens, tmp_path):
    tables.write_case(tmp_path, model, [{"text": " late" * (tokens - 2)}])
    found = tables.plan(recipe, tmp_path, "--chip", chip, "--cards", 1, "--max_length", tokens, "--yarn_factor", 4)
    assert found["fits"]
    assert found["largest_pass"]["computed"] + found["largest_pass"]["trunk"] > tokens - 10


@needs_shared
def test_no_advice_cuts_into_the_prompts(tmp_path):
    rows = [support.chat(f"{number}" + " late" * 16_000, "refund") for number in range(2)]
    tables.write_case(tmp_path, "Qwen3-32B", rows)
    flags = ["--chip", "910B4", "--max_length", 16384]
    refused = tables.plan(QLORA, tmp_path, *flags, "--cards", 2)
    assert (refused["fits"], bool(refused["advice"])) == (False, True)
    for way in refused["advice"]:
        assert "max_length" not in way["flags"]
        assert tables.plan(QLORA, tmp_path, *flags, *shlex.split(way["flags"]), "--cards", way["cards"])["fits"]


def test_a_plan_that_fills_the_card_says_how_little_would_do(plan):
    filled = plan("--chip", "910B2", "--max_length", 8192)
    least, flags = re.search(r"needs at least ([\d.]+) GiB \((.*?)\)", filled["printed"]).groups()
    assert float(least) == pytest.approx(filled["least_bytes"] / GIB, abs=0.05)
    lean = plan("--chip", "910B2", "--max_length", 8192, *shlex.split(flags))
    assert lean["peak_bytes"] == filled["least_bytes"] < filled["peak_bytes"] / 2


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_read(seven_b, long_rows, tmp_path, monkeypatch):
    monkeypatch.setattr("ascend_recipes.base.host.host_memory", lambda: 16 * GIB)
    argv = [RECIPE / "train.py", *recipe_flags(seven_b, long_rows, tmp_path / "out")]
    assert all(words in refusal(*argv) for words in ("does not fit this CPU", "--quantize nf4", "--ignore_plan"))
    assert not (tmp_path / "out").exists()
    assert "lacks its weights" in refusal(*argv, "--ignore_plan")


def test_a_run_follows_its_plan_and_keeps_it(model_folder, chats, tmp_path, monkeypatch, capsys):
    out, argv = tmp_path / "out", recipe_flags(model_folder, chats, tmp_path / "out", "--plan")
    with pytest.raises(SystemExit):
        run_script(RECIPE / "train.py", *argv)
    roomy = json.loads((out / "plan.json").read_text())
    monkeypatch.setattr(Fitter, "available", lambda *_: roomy["peak_bytes"] - 1)
    train(model_folder, chats, out)
    kept = (out / "plan.json").read_text()
    assert (roomy["settings"]["recompute"], json.loads(kept)["settings"]["recompute"]) == (0, 1)
    assert "Recomputing 1 of 3 layers" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        run_script(RECIPE / "train.py", *argv, "--chip", "910B2")
    assert (out / "plan.json").read_text() == kept


def test_the_summary_has_the_piece_size_that_the_ranks_agreed_on(model_folder, chats, tmp_path, monkeypatch):
    monkeypatch.setattr(
        Plan, "agreed_across_ranks", lambda plan, _: replace(plan, setup=replace(plan.setup, micro_batch_tokens=77))
    )
    assert train(model_folder, chats, tmp_path / "out", "--max_steps", 1)["settings"]["micro_batch_tokens"] == 77


def test_running_out_of_memory_ends_with_a_leaner_setting(model_folder, long_rows, tmp_path, monkeypatch, plan):
    planted.plant(monkeypatch.setattr, "out_of_memory", 1)
    said = refusal(RECIPE / "train.py", *recipe_flags(model_folder, long_rows, tmp_path / "out", "--eval_fraction", 0))
    advice = re.search(r"try next: (--recompute [0-3] --micro_batch_tokens \d+)$", said)[1]
    before, after = (plan(*flags, model=model_folder)["peak_bytes"] for flags in ([], advice.split()))
    assert after <= 0.85 * before


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--chip", "910B2"], "go with --plan"),
        (["--cards", 2], "go with --plan"),
        (["--plan", "--trial"], "Give one of them"),
        (["--plan", "--chip", "H100"], "Ascend910B2"),
        (["--plan", "--chip", "910B"], "could be several chips"),
        (["--plan", "--chip", "310P3", "--bf16"], "has no bf16"),
        (["--plan", "--quantize", "nf4", "--deepspeed", "zero3"], "--quantize none"),
        (["--plan", "--recompute", 9], "more than this model's 3 layers"),
    ],
    ids=str,
)
def test_what_is_refused(flags, said, model_folder, chats, tmp_path):
    assert said in refusal(RECIPE / "train.py", *recipe_flags(model_folder, chats, tmp_path / "out", *flags))


def test_chips_are_read_as_people_type_them():
    assert {chips.named(text).name for text in ("910b3", "Ascend 910B3", " ASCEND910B3")} == {"Ascend910B3"}
    assert (chips.named("Ascend910B").is_a2_or_later, chips.named("910B4-1").gib) == (False, 64)
    assert [chips.peak_tflops(name) for name in ("Ascend910B2", "NVIDIA A100-SXM4-80GB", "Tesla T4")] == [
        354,
        312,
        None,
    ]
    with pytest.raises(UserError):
        chips.named("")


@pytest.mark.slow
def test_run_sh_plans_for_its_cards_in_one_process_even_with_a_broken_cann(model_folder, chats, tmp_path):
    flags = ["--model", model_folder, "--data", chats, "--output_dir", tmp_path / "out", "--plan", "--chip=910B3"]
    ended = support.launch(flags, recipe=QLORA, NNODES="3", **ascend.machine(tmp_path, cann=False))
    assert (ended.returncode, ended.stdout.count("Estimate for each of 6 x Ascend910B3")) == (0, 1), ended.stderr


@pytest.mark.parametrize("recipe", [RECIPE, FULL], ids=["lora", "full"])
def test_a_trial_prints_memory_and_hours_and_touches_nothing(recipe, model_folder, chats, tmp_path, capsys):
    steps = train(model_folder, chats, tmp_path / "out", "--num_train_epochs", 2, recipe=recipe)["steps"]
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    flags = recipe_flags(model_folder, chats, tmp_path / "out", "--num_train_epochs", 2, "--patience", 1, "--trial")
    run_script(recipe / "train.py", *flags)
    printed = capsys.readouterr().out
    assert re.search(rf"Peak memory: .* by the plan.*\nSpeed: [\d,]+ tokens/s.*\n.* {steps} steps in about", printed)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_trial_scales_its_time_to_the_run_and_ends_with_the_largest_step(model_folder, tmp_path, monkeypatch, capsys):
    """On a clock that charges a second for each token."""
    rows = support.write_jsonl(tmp_path / "rows.jsonl", [{"text": f"{i} " + "late " * (9 + i)} for i in range(160)])
    taken, add = [], planted.PackedTrainer.training_step

    def step(trainer, model, inputs, *args):
        taken.append(inputs["step"].counts["tokens"])
        return add(trainer, model, inputs, *args)

    monkeypatch.setattr(planted.PackedTrainer, "training_step", step)
    monkeypatch.setattr(
        "ascend_recipes.runs.watching.progress.time", type("Clock", (), {"perf_counter": lambda: float(sum(taken))})
    )
    flags = ["--eval_fraction", 0, "--num_train_epochs", 2, "--gradient_accumulation_steps", 8]
    run_script(RECIPE / "train.py", *recipe_flags(model_folder, rows, tmp_path / "out", *flags, "--trial"))
    hours, largest = float(re.search(r"about ([\d.]+) hours", capsys.readouterr().out)[1]), taken[-1]
    taken.clear()
    summary = train(model_folder, rows, tmp_path / "out", *flags)
    assert (summary["train_seconds"] / 3600, summary["tokens_per_second"]) == (pytest.approx(hours, 0.01), 1)
    assert largest > max(taken)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]], ids=str)
def test_flops_equal_torchs_count_of_the_products(targets, plain, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # torch does not count its products
    monkeypatch.setattr("ascend_recipes.fast.layers.join_projections", lambda _: None)  # which pads LoRA's B with zeros
    model = with_lora(tiny.model(num_hidden_layers=6), targets).train()
    fast = fast_path.enable(model, 999, plain)
    step = StepBuilder(fast, 2048)([random_step(random.Random(4))])
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        for piece in (one.inputs for one in step.walk.passes):
            model(**piece).loss.backward()
    # Attention's products are counted apart. An old torch makes them with `bmm`.
    counts = counter.get_flop_counts()["Global"]
    counted = sum(n for operator, n in counts.items() if "mm" in str(operator) and operator is not torch.ops.aten.bmm)
    assert flops.model_flops(model, fast, {**step.counts, "attended_pairs": 0}) == pytest.approx(counted, rel=0.01)


def test_attention_counts_each_pair_that_is_computed_once():
    sequences = random_step(random.Random(4))
    prefixes = {tuple(s.input_ids[:end]) for s in sequences for end in range(1, len(s))}
    step = StepBuilder(fast_path.FastPath(True, True), 10**6)([sequences])
    assert step.counts["attended_pairs"] == sum(map(len, prefixes))


def test_the_summary_gives_utilisation_with_its_peak(model_folder, chats, tmp_path):
    unknown = train(model_folder, chats, tmp_path / "a")
    assert (unknown["peak_tflops"], unknown["model_flops_utilization"]) == (None, None)
    known = train(model_folder, chats, tmp_path / "b", "--peak_tflops", 0.5)
    assert (known["peak_tflops"], known["model_flops"]) == (0.5, unknown["model_flops"])
    assert 0 < known["model_flops_utilization"] < 1


def test_utilisation_is_of_the_chips_own_peak_in_16_bits():
    def share(precision, stated=None):
        return flops.utilisation(354 * 10**12, 4, Device("npu", "Ascend910B2", precision), stated)[
            "model_flops_utilization"
        ]

    assert (share("bf16"), share("fp32"), share("bf16", 177)) == (0.25, None, 0.5)


def test_a_sample_of_several_sequences_counts_them_all(tmp_path):
    tokenizer = model_files.load_tokenizer(str(tiny.save_model(tmp_path / "model", "qwen3", "qwen3")))
    rows = support.write_jsonl(tmp_path / "rows.jsonl", support.conversations(20))
    samples = run_data.usable([str(rows)], support.read_options(), Tokenization(tokenizer))[0]
    assert max(map(len, samples)) > 1
    assert samples.tokens().tolist() == [sum(map(len, sample)) for sample in samples]


@pytest.mark.parametrize(("each", "machines"), [(16, 1), (4, 2)])
def test_host_memory_is_for_the_cards_of_one_machine(each, machines, plan, monkeypatch):
    monkeypatch.setenv("NPROC", str(each))
    monkeypatch.setenv("NNODES", str(machines))
    made = plan("--chip", "910B2", "--deepspeed", "zero2_offload", recipe=FULL)
    assert made["host_bytes"] == pytest.approx(each * 2 * GIB + (20 / machines + 4) * 7_615_616_512, rel=1e-6)


def test_the_next_setting_keeps_the_checkpoints_of_a_zero_run_or_says_that_it_cannot():
    def advice(cards, **changes):
        chooser = fitter(64, lora=False)
        setup = chooser.resolve(requested(cards=cards, deepspeed="auto", **changes))
        assert setup.deepspeed == "zero2"
        return Plan(chooser, setup, [], {}, setup).next_to_try()

    assert re.fullmatch(
        r"--recompute \d+ --micro_batch_tokens \d+ --deepspeed zero2", advice(8, micro_batch_tokens=8192)
    )
    assert advice(4, micro_batch_tokens=2048, recompute=28).endswith("in a new --output_dir)")


def test_a_trial_outlasts_the_settling_of_fp16s_loss_scale():
    skips, args, state = Skips(), Namespace(fp16=True), Namespace(global_step=5, max_steps=5)
    skips.streak, skips.is_the_whole_run = 5, False
    skips.require_passing(args, state)
    skips.is_the_whole_run = True
    with pytest.raises(UserError, match="fp16"):
        skips.require_passing(args, state)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("recipe", tables.CASES, ids=lambda recipe: recipe.name)
def test_a_readmes_table_is_the_plans(recipe):
    """`python -m tests.listings.fits` prints them anew."""
    assert tables.table(recipe) in (recipe / "README.md").read_text()


@pytest.mark.slow
@needs_shared
def test_the_table_of_families_is_the_codes():
    """`python -m tests.listings.families` prints it anew."""
    assert families.table() in (support.ROOT / "docs/models.md").read_text()


def test_lora_takes_zero3_only_once_the_weights_do_not_fit_a_card(plan, tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "32b")
    Qwen2Config(**SEVEN_B | {"num_hidden_layers": 112}).save_pretrained(tmp_path / "32b")
    flags = ["--chip", "Ascend910B4", "--max_length", 2048]
    assert plan(*flags, "--cards", 4)["settings"]["deepspeed"] is None
    assert "with NPROC=4  (" in (on_one := plan(*flags, model=tmp_path / "32b"))["printed"] and not on_one["fits"]
    assert "--cards 4, and NPROC=4 to train  (" in plan(*flags, "--cards", 1, model=tmp_path / "32b")["printed"]
    on_four = plan(*flags, "--cards", 4, model=tmp_path / "32b")
    assert (on_four["fits"], on_four["settings"]["deepspeed"]) == (True, "zero3")


def test_each_way_to_need_less_disk_saves_what_it_says(plan):
    flags = ["--chip", "Ascend910B2", "--cards", 8, "--save_total_limit", 2]
    usual = plan(*flags, recipe=FULL)
    ways = re.findall(r"(?m)^  (--.*) saves ([\d.]+) GiB", usual["printed"])
    assert len(ways) == 3
    for way, gib in ways:
        with_it = plan(*flags, *way.split(), recipe=FULL)
        saved = usual["disk_bytes"]["checkpoints"] - with_it["disk_bytes"]["checkpoints"]
        assert saved / GIB == pytest.approx(float(gib), abs=0.6)


def test_the_hours_follow_from_the_flops_and_the_assumed_utilisation(plan):
    flags = ["--chip", "Ascend910B2", "--max_length", 2048, "--num_train_epochs", 2, "--peak_tflops", 100]
    made = plan(*flags, "--plain")  # which shares no prefix, and is taken to be half as fast
    found = made["duration"]
    assert f"{found['steps']} steps, with {found['tokens']:,} tokens" in made["printed"]
    low, high = found["utilisation"]
    assert (
        f"between {100 * low:.2g}% and {100 * high:.2g}% of their peak FLOPs. That share is assumed" in made["printed"]
    )
    assert high == pytest.approx(3 * low) and high == pytest.approx(0.45 / 2, abs=0.01)
    # Qwen2.5-7B has 7.07e9 weights in its products, and a frozen one costs four FLOPs a token. Attention adds a little.
    at_the_peak = 4 * 7.07e9 * found["tokens"] / 100e12 / 3600
    assert found["hours"] == pytest.approx([at_the_peak / high, at_the_peak / low], rel=0.08)


def test_the_hours_count_the_weights_that_zero3_gathers_and_are_not_guessed_for_the_host(plan):
    flags = ["--chip", "Ascend910B2", "--cards", 2, "--peak_tflops", 1e9]  # so the products take no time
    flags += ["--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 1, "--max_length", 2048]
    found = plan(*flags, "--deepspeed", "zero3")["duration"]
    # A step is one piece. Forwards and backwards, a card fetches the other's half of 7.6e9 weights of two bytes.
    fetched = found["steps"] * 2 * 7.6e9
    assert found["hours"] == pytest.approx([fetched / 50e9 / 3600, fetched / 10e9 / 3600], rel=0.02)
    offloaded = plan(*flags, "--deepspeed", "zero3_offload")
    assert offloaded["duration"]["hours"] is None and "--trial measures the hours" in offloaded["printed"]


def test_after_a_trial_the_plan_of_the_same_job_has_its_hours(model_folder, tmp_path, capsys):
    rows = support.write_jsonl(tmp_path / "rows.jsonl", support.conversations(23))

    def hours(*flags):
        with pytest.raises(SystemExit):
            run_script(RECIPE / "train.py", *recipe_flags(model_folder, rows, tmp_path / "out", "--plan", *flags))
        return json.loads((tmp_path / "out/plan.json").read_text())["duration"]["hours"]

    assert hours() is None
    run_script(RECIPE / "train.py", *recipe_flags(model_folder, rows, tmp_path / "out", "--trial"))
    once, twice = hours("--num_train_epochs", 1), hours("--num_train_epochs", 2)
    assert twice[0] == twice[1] == pytest.approx(2 * once[0], rel=0.01) and once[0] > 0
    assert "At the speed that --trial measured" in capsys.readouterr().out
    assert hours("--lora_rank", 4) is None
