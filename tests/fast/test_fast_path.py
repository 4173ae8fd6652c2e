"""Speed never changes the maths: loss and gradients are those of stock transformers, one sample at a time."""

import copy
import random
import re

import pytest
import torch
from peft import LNTuningConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from ascend_recipes.data.batches.packing import pack
from ascend_recipes.fast import fast_path, kernels, recompute
from ascend_recipes.fast.families import DENSE_TEXT_MODELS, FAMILIES, WITH_LEAN_LAYER, LayerKind
from ascend_recipes.fast.piece_forward import model_inputs
from tests.helpers import tiny
from tests.helpers.proof import check_step
from tests.helpers.reference import assert_close, gradients, random_step, sequence, stock_loss, with_lora
from tests.helpers.support import PORTABLE, needs_shared

UNFUSED = PORTABLE[:3]
# What a family's config needs beside `tiny.SIZES`.
SMALL = {"qwen3_5_text": tiny.LINEAR_ATTENTION, "qwen3_moe": tiny.QWEN_EXPERTS, "deepseek_v2": tiny.DEEPSEEK}
SMALL |= {"qwen3_5_moe_text": tiny.HYBRID_EXPERTS, "glm4_moe": tiny.GLM}


def small_model(family, **changes):
    """Its scales and caps are not the config's defaults, which are often 1 and would hide one that we leave out."""
    defaults = AutoConfig.for_model(family).to_dict()
    scales = [
        name for name in defaults if re.search("(scale|scaling|multiplier|softcapping)$", name) and "rope" not in name
    ]
    return tiny.model(family, **dict.fromkeys(scales, 3.0) | SMALL.get(family, {}) | changes)


def test_a_family_that_scales_its_logits_would_fail_these_tests(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "granite", LayerKind())
    with pytest.raises(AssertionError, match="Obtained"):
        check_step(with_lora(small_model("granite")), random_step(random.Random(5)), tmp_path)


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("family", DENSE_TEXT_MODELS)
def test_random_steps_equal_stock_transformers(family, seed, tmp_path):
    rng = random.Random(f"{family}{seed}")
    model = with_lora(small_model(family, tie_word_embeddings=rng.random() < 0.5))
    piece, recomputed = rng.choice([1, 16, 64, 200, 2048]), rng.randint(0, 3)
    check_step(model, random_step(rng), tmp_path, piece, recomputed)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in WITH_LEAN_LAYER])
def test_each_family_that_keeps_its_own_layer_equals_stock_transformers(family, tmp_path):
    model = with_lora(small_model(family), ["q_proj", "o_proj"])
    fast_paths = PORTABLE[2:] if family.startswith("qwen3_5") else PORTABLE  # its linear attention can't be packed
    check_step(model, random_step(random.Random(5)), tmp_path, 64, 1, fast_paths=fast_paths)


@pytest.mark.parametrize("piece", [8, 30, 2048])
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama"])
def test_nested_identical_and_prefix_samples_together(family, piece, tmp_path):
    system, tools = list(range(10, 20)), list(range(30, 36))
    paths = [
        [*system, *tools, 1, 2, 3],
        [*system, *tools, 1, 2, 3],
        [*system, *tools, 1, 4],
        [*system, 5, 6],
        system,
        [7, 8],
    ]
    check_step(with_lora(tiny.model(family)), [sequence(p, range(len(p) // 2, len(p))) for p in paths], tmp_path, piece)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("published", [("Qwen2.5-7B-Instruct", "tokenizer-qwen2.5"), ("Qwen3-0.6B", "tokenizer-qwen3")])
def test_published_configs_with_their_real_vocabulary(published, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.save_shrunk(tmp_path, *published), dtype=torch.float32)
    check_step(with_lora(model), random_step(random.Random(3), 151_000), tmp_path, 200, 1)


def test_plain_gives_the_same_gradient(tmp_path):
    check_step(with_lora(tiny.model()), random_step(random.Random(0)), tmp_path, plain=True, fast_paths=[])


@pytest.mark.parametrize("tied", [False, True])
def test_every_weight_trained(tied, tmp_path):
    check_step(
        tiny.model("llama", tie_word_embeddings=tied),
        random_step(random.Random(5)),
        tmp_path,
        64,
        2,
        fast_paths=UNFUSED,
    )


@pytest.mark.parametrize("options", [{"targets": ["v_proj", "lm_head"]}, {"use_dora": True}, {"use_rslora": True}])
def test_other_kinds_of_adapter(options, tmp_path):
    fast_paths = [*UNFUSED, "lean_dora"] if "use_dora" in options else PORTABLE
    check_step(with_lora(tiny.model(), **options), random_step(random.Random(5)), tmp_path, 64, fast_paths=fast_paths)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("mistral", {"sliding_window": 6}, "sliding window"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}, "sliding window"),
        ("qwen3_5_text", tiny.LINEAR_ATTENTION, "linear_attention layers"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "position encoding"),
        ("gemma2", {"final_logit_softcapping": 2.0}, "gemma2 models"),
    ],
)
def test_a_model_that_cannot_be_packed_says_why_and_stays_exact(family, changes, reason, tmp_path, capsys):
    sequences = [sequence(list(range(start, start + 20)), range(9, 20)) for start in (3, 3, 50, 90)]
    fast_paths = [] if family == "gemma2" else PORTABLE[2:]
    check_step(with_lora(tiny.model(family, **changes)), sequences, tmp_path, recomputed=1, fast_paths=fast_paths)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Fast path")]
    assert reason in line


def test_no_tensor_is_square_in_the_length_of_the_piece():
    model, shapes = with_lora(tiny.model()), []
    fast_path.enable(model, 30)
    (piece,) = pack([sequence([1, 2, *[i] * 28], {29}) for i in range(3, 43)], 2048)

    class Shapes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            shapes.extend(t.shape for t in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(t))
            return result

    with Shapes():
        model(**model_inputs(piece, packed=True)).loss.backward()
    assert max(sum(size >= len(piece.input_ids) for size in shape) for shape in shapes) == 1


def test_generation_and_padded_batches_are_as_stock():
    model = with_lora(tiny.model()).eval()
    stock = copy.deepcopy(model)
    fast_path.enable(model, 10)
    batch = {
        "input_ids": torch.tensor([[0, 0, 5, 6], [7, 8, 9, 3]]),
        "attention_mask": torch.tensor([[0, 0, 1, 1], [1] * 4]),
    }
    assert torch.equal(*(m.generate(**batch, max_new_tokens=6, pad_token_id=0) for m in (model, stock)))
    with model.disable_adapter(), stock.disable_adapter():
        torch.testing.assert_close(model(**batch).logits, stock(**batch).logits)


def test_a_copy_of_a_model_on_the_fast_path_runs_its_own_weights():
    model, sequences = tiny.model(), random_step(random.Random(1))
    stock = copy.deepcopy(model)
    fast_path.enable(model, 999)
    twin, (piece,) = copy.deepcopy(model), pack(sequences, 9999)
    for one in (twin, stock):
        for weight in one.parameters():
            weight.data.mul_(0.5)
    losses = [one(**model_inputs(piece, packed=True)).loss.item() for one in (twin, model)]
    assert losses[0] == pytest.approx(stock_loss(stock, sequences).item(), rel=1e-5)
    assert losses[0] != pytest.approx(losses[1], rel=1e-2)


def test_enabling_twice_changes_nothing_and_disabling_leaves_a_stock_model_with_the_users_own_forward():
    model, (piece,), calls = with_lora(tiny.model()), pack(random_step(random.Random(1)), 9999), []
    head = model.get_output_embeddings()
    head.forward = own = lambda hidden: calls.append(1) or hidden @ head.weight.T
    before = [sorted(vars(module)) for module in model.modules()]
    losses = []
    for _ in range(2):
        fast_path.enable(model, 999)
        losses.append(model(**model_inputs(piece, packed=True)).loss.item())
    assert (losses[0], calls) == (losses[1], [])
    model(torch.tensor([[1]]))
    assert calls == [1]
    fast_path.disable(model)
    assert [sorted(vars(module)) for module in model.modules()] == before
    assert (head.forward, model.config._attn_implementation) == (own, "sdpa")


def test_one_models_kernels_reach_neither_another_model_nor_its_own_earlier_copy():
    model, other, ids = tiny.model(), tiny.model(), torch.tensor([[1, 2, 3]])
    fast_path.enable(model, 9)
    earlier, want = copy.deepcopy(model), other(ids).logits
    kernels.use_stock_rotary(model, "apply_rotary_pos_emb", lambda query, key, *_: (query, key))
    later = copy.deepcopy(model)
    assert [torch.allclose(one(ids).logits, want, atol=1e-4) for one in (model, later, earlier, other)] == [
        False,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("unknown", [{"pixel_values": torch.ones(1, 3, 4, 4)}, {"output_hidden_states": True}], ids=min)
def test_an_input_that_a_piece_does_not_take_raises(unknown):
    model, (piece,) = with_lora(tiny.model()), pack([sequence([1, 2, 3], {2})], 9)
    fast_path.enable(model, 9)
    with pytest.raises(TypeError, match=f"does not take {min(unknown)}"):
        model(**model_inputs(piece, packed=True), **unknown)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_recompute_runs_that_many_layers_twice(count):
    model, runs = with_lora(tiny.model()).train(), []
    recompute.enable(model, count)
    for layer in model.get_base_model().model.layers:
        layer.input_layernorm.register_forward_hook(lambda *_: runs.append(1))
    stock_loss(model, [sequence([1, 2, 3], {2})]).backward()
    assert len(runs) == 3 + count


@pytest.mark.parametrize("count", [0, 1, 3])
def test_recompute_runs_that_many_layers_twice_in_a_piece_too(count):
    model, runs = with_lora(tiny.model()).train(), []
    recompute.enable(model, count)
    fast_path.enable(model, 3)
    kernels.attach(model).swiglu = lambda gate, up: runs.append(1) or gate * up
    model(**model_inputs(*pack([sequence([1, 2, 3], {2})], 9), packed=True)).loss.backward()
    assert len(runs) == 3 + count


@pytest.mark.parametrize("recomputed", [0, 3])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj", "up_proj"]])
def test_dropout_follows_peft_under_the_same_seed(targets, recomputed):
    """One sample, all of it trained, so that both draw masks of the same shapes in the same order."""
    model = with_lora(tiny.model("qwen3"), targets, lora_dropout=0.3).train()
    stock, ids = copy.deepcopy(model), list(range(30))
    torch.manual_seed(0)
    logits = stock(input_ids=torch.tensor([ids[:-1]])).logits[0]
    torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:])).backward()
    recompute.enable(model, recomputed)
    fast_path.enable(model, 30)
    torch.manual_seed(0)
    model(**model_inputs(*pack([sequence(ids, range(30))], 99), packed=True)).loss.backward()
    assert_close(gradients(model), gradients(stock))


@pytest.mark.parametrize(
    ("changes", "options"),
    [({"hidden_act": "gelu"}, {}), ({"attention_bias": True, "mlp_bias": True}, {"bias": "all"})],
    ids=["another activation", "trained biases"],
)
def test_other_kinds_of_layer(changes, options, tmp_path):
    model = with_lora(tiny.model("llama", **changes), **options)
    for name, weight in model.named_parameters():
        if name.endswith(("norm.weight", "bias")):  # they start at one and zero, which would hide a term left out
            weight.data.uniform_(0.5, 1.5)
    check_step(model, random_step(random.Random(5)), tmp_path, 64)


@pytest.mark.parametrize("onednn", [False, True])
def test_with_and_without_onednn(onednn, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "ascend_recipes.fast.products._HAS_ONEDNN", torch.backends.mkldnn.is_available()
    )  # whoever made the CPU
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", onednn)
    check_step(with_lora(tiny.model()), random_step(random.Random(5)), tmp_path, 64)


def test_without_a_plan_recompute_auto_follows_the_device():
    model = tiny.model()
    assert [recompute.layer_count(model, "auto", device) for device in ("cpu", "cuda", "npu")] == [0, 3, 3]


@pytest.mark.parametrize("autocast", [False, True])
def test_fused_lora_follows_peft_with_dropout_and_a_bf16_base(autocast):
    model = with_lora(tiny.model().bfloat16(), lora_dropout=0.3).train()
    stock, found = copy.deepcopy(model), []
    fast_path.enable(model, 10)
    for each in (model, stock):
        layer = each.get_base_model().model.layers[0].mlp.up_proj
        torch.manual_seed(0)
        with torch.autocast("cpu", enabled=autocast):
            output = layer(torch.randn(1, 50, 32).bfloat16())
        output.float().square().sum().backward()
        assert output.dtype == torch.bfloat16
        found.append({"output": output.float(), **gradients(layer)})
    assert_close(*found, tolerance=0.02)  # a few roundings to bf16's eight bits


@pytest.mark.parametrize("recomputed", [0, 3])
@pytest.mark.parametrize("part", ["mlp", "input_layernorm", "mlp.up_proj", "self_attn.v_proj.base_layer"])
def test_a_users_hook_on_part_of_a_layer_is_obeyed(part, recomputed, tmp_path):
    model = with_lora(tiny.model())
    for layer in model.get_base_model().model.layers[::2]:
        layer.get_submodule(part).register_forward_hook(lambda _, __, result: result / 2)
    check_step(model, random_step(random.Random(4)), tmp_path, recomputed=recomputed)


def test_tuned_norms_in_pefts_wrappers(tmp_path):
    model = get_peft_model(tiny.model(), LNTuningConfig(task_type="CAUSAL_LM", target_modules=["input_layernorm"]))
    check_step(model, random_step(random.Random(4)), tmp_path, fast_paths=UNFUSED)
