"""The plan's formula, against the live bytes of tensors in real training steps."""

import functools
import json
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
from transformers import AutoConfig

from tests.helpers import ascend, support, tiny
from tests.helpers.reference import sequence
from tests.helpers.support import FULL, RECIPE, ROOT, SHARED, needs_shared
from tests.helpers.tracing import Case

GIB = 2**30
SMALL = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 6, "head_dim": 64, "vocab_size": 4096}
TARGETS = {"Qwen2.5-7B-Instruct": "all-linear", "Qwen3-32B": ["q_proj", "v_proj"]}  # a large adapter, and a small one


def text(tokens):
    return [sequence(list(range(tokens)), range(tokens))]


def small(family="qwen2"):
    return AutoConfig.for_model(family, **{**tiny.SIZES, **SMALL})


@functools.cache
def published(name, tokens, share, quantize="none", plain=False, piece=10**6):
    """The traced peak, and the planned one."""
    config = AutoConfig.from_pretrained(SHARED / "models" / name)
    recomputed = int(share * config.num_hidden_layers)
    case = Case(config, text(tokens), recomputed, targets=TARGETS[name], quantize=quantize, plain=plain, piece=piece)
    # In a process of its own: the untouched gigabytes would stay in this one's heap, and it could no longer fork.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(case.traced).result(), case.planned()


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("share", [0, 0.5, 1], ids=["none", "some", "all"])
@pytest.mark.parametrize("tokens", [512, 2048, 8192])
@pytest.mark.parametrize(("name", "quantize"), [("Qwen2.5-7B-Instruct", "none"), ("Qwen3-32B", "nf4")])
def test_published_configs(name, quantize, tokens, share, record_property):
    traced, planned = published(name, tokens, share, quantize)
    record_property("gib", (traced / GIB, planned / GIB))
    assert planned == pytest.approx(traced, rel=0.1)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(("quantize", "tokens", "limit"), [("none", 2048, 16), ("none", 8192, 20), ("nf4", 2048, 8)])
def test_peaks_of_the_7b_with_every_layer_recomputed(quantize, tokens, limit):
    traced, planned = published("Qwen2.5-7B-Instruct", tokens, 1, quantize)
    assert 5 * GIB < traced < limit * GIB
    assert planned == pytest.approx(traced, rel=0.1)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(
    ("name", "quantize", "tokens", "piece", "limit"),
    [  # what a 910B4 or a 910B2 has left beside the reserve; last, the 7B's leanest setting
        ("Qwen2.5-7B-Instruct", "none", 32768, 2048, 25.5),
        ("Qwen2.5-7B-Instruct", "none", 131072, 2048, 53.8),
        ("Qwen3-32B", "nf4", 32768, 2048, 53.8),
        ("Qwen2.5-7B-Instruct", "none", 8192, 256, 17),
    ],
)
def test_a_long_sample_fits_one_card(name, quantize, tokens, piece, limit, record_property):
    traced, planned = published(name, tokens, 1, quantize, piece=piece)
    record_property("gib", (traced / GIB, planned / GIB))
    assert traced < limit * GIB
    assert planned == pytest.approx(traced, rel=0.05)


@pytest.mark.parametrize("recomputed", [0, 6])
@pytest.mark.parametrize(("prefix", "leaves"), [(900, 1), (300, 8), (1100, 8)])
def test_real_tensors_behind_a_trunk(prefix, leaves, recomputed):
    sequences = [sequence([*range(prefix), *[i] * 65], range(prefix + 5, prefix + 65)) for i in range(leaves)]
    case = Case(small(), sequences, recomputed, "fp32", piece=128)
    assert case.planned() == pytest.approx(case.traced(fake=False), rel=0.1)


def test_memory_grows_by_keys_values_and_their_gradients_and_not_with_the_samples_behind_a_prefix():
    def traced(prefix, leaves):
        sequences = [sequence([*[7] * prefix, *[10 + i] * 32], range(prefix, prefix + 32)) for i in range(leaves)]
        return Case(small(), sequences, piece=64, precision="fp32").traced()

    config = small()
    for_each_token = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * (4 + 4)
    assert traced(4096, 4) - traced(2048, 4) < 1.4 * 2048 * for_each_token
    assert traced(2048, 64) == pytest.approx(traced(2048, 4), rel=0.001)


@pytest.mark.parametrize("recomputed", [0, 3, 6])
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_real_tensors_with_a_shared_prefix(family, recomputed):
    sequences = [sequence([*range(150), *[i] * 50], range(165, 200)) for i in range(8)]
    case = Case(small(family), sequences, recomputed, "fp32")
    assert case.planned() == pytest.approx(case.traced(fake=False), rel=0.1)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"], None], ids=str)
def test_real_tensors_with_each_kind_of_tuning(targets, plain):
    case = Case(small(), text(512), 0, "fp32", targets, plain=plain)
    assert case.planned() == pytest.approx(case.traced(fake=False), rel=0.1)


@pytest.mark.parametrize("recomputed", [0, 6])
@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"trainable_token_indices": {"embed_tokens": [7, 8], "lm_head": [7, 8]}}],
    ids=["dora", "tokens"],
)
def test_real_tensors_with_a_variant(options, recomputed):
    case = Case(small(), text(512), recomputed, "fp32", lora_options=options)
    assert case.planned() == pytest.approx(case.traced(fake=False), rel=0.1)


@pytest.mark.parametrize("recomputed", [0, 6])
@pytest.mark.parametrize("targets", ["all-linear", None])
def test_under_autocast(targets, recomputed):
    case = Case(small("qwen3"), text(1024), recomputed, "bf16", targets)
    assert case.planned() == pytest.approx(case.traced(), rel=0.1)


def shrunk(config, folder):
    """Its buckets are meant for billions of weights, and would hide all else."""
    if config == "none":
        return config
    settings = json.loads((ROOT / f"ds_configs/{config}.json").read_text())
    section = settings["zero_optimization"]
    section |= {key: size // 1000 for key, size in section.items() if type(size) is int and size > 10**6}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder / "config.json"


@pytest.mark.slow
@pytest.mark.simulated_npu
@pytest.mark.parametrize(
    ("recipe", "config"),
    [(FULL, name) for name in ("none", "zero2", "zero2_offload", "zero3", "zero3_offload")] + [(RECIPE, "zero3")],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_trial_on_two_simulated_cards_meets_its_plan(recipe, config, tmp_path):
    """Real DeepSpeed and real tensors. Only a second device shows what is on the card, and what is offloaded."""
    model = tiny.save_model(tmp_path / "model", **SMALL, initializer_range=0.02)
    rows = support.write_jsonl(tmp_path / "rows.jsonl", [{"text": f"{i} " + "late " * 124} for i in range(8)])
    flags = ["--model", model, "--data", rows, "--eval_fraction", 0, "--gradient_accumulation_steps", 2, "--trial"]
    flags += ["--micro_batch_tokens", 128, "--deepspeed", shrunk(config, tmp_path)]
    ended = support.launch(
        flags, tmp_path, recipe, NPROC="2", **ascend.machine(tmp_path, cards=2), **ascend.warm_simulator()
    )
    assert ended.returncode == 0, ended.stderr
    ((real, planned),) = re.findall(r"Peak memory: ([\d.]+) MiB, and ([\d.]+) MiB by the plan", ended.stdout)
    assert float(planned) == pytest.approx(float(real), rel=0.1)
