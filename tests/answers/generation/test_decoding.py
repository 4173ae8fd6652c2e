"""The decoder and its batches, against stock `generate` on one row at a time."""

import copy
import itertools
import math
import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ascend_recipes.answers.generation.answers import Request
from ascend_recipes.answers.generation.decoding import Completion, Decoder
from ascend_recipes.answers.generation.local import Batching, LocalModel, read_completion
from ascend_recipes.answers.generation.sampling import Reasoning, Sampling
from ascend_recipes.fast import fast_path
from tests.helpers import tiny
from tests.helpers.reference import with_lora

STOPS = list(range(40))  # so many, that rows of a random model end at different lengths
MODELS = {
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "llama": ("llama", {}),
    "a sliding window": ("mistral", {"sliding_window": 12}),
    "linear attention": ("qwen3_5_text", tiny.LINEAR_ATTENTION),
    "experts": ("qwen3_moe", tiny.QWEN_EXPERTS),
    "latent attention": ("deepseek_v2", tiny.DEEPSEEK),
    "an unknown family": ("olmo2", {}),
}


def prompts_behind(prefix_length, seed=0):
    """Among them are two equal ones, and one that is the start of another."""
    rng = random.Random(seed)
    prefix, *rests = (rng.choices(range(40, 512), k=length) for length in (prefix_length, 1, 9, 4, 2, 14))
    return [prefix + rest for rest in (*rests, rests[1], rests[1][:3])]


def stock(model, prompt, most):
    options = {"eos_token_id": STOPS, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=most, do_sample=False, **options)
    ids = out.sequences[0, len(prompt) :].tolist()
    logprobs = [logits[0].log_softmax(-1)[token].item() for logits, token in zip(out.logits, ids, strict=True)]
    stopped = ids[-1] in STOPS
    return Completion(ids[: len(ids) - stopped], pytest.approx(logprobs, abs=2e-4), stopped)


def shapes_of_passes(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


@pytest.mark.parametrize("name", MODELS)
def test_answers_and_probabilities_are_those_of_stock_generate(name, monkeypatch):
    monkeypatch.setattr("ascend_recipes.answers.generation.decoding._PADDING_WORTH_A_PASS", 8)
    family, sizes = MODELS[name]
    reference, prompts = tiny.model(family, **sizes).eval(), prompts_behind(10)
    wanted, model = [stock(reference, prompt, 8) for prompt in prompts], copy.deepcopy(reference)
    assert len({len(one.ids) for one in wanted}) > 1
    assert Decoder(model, STOPS, plain=True).complete(prompts, 8) == wanted
    fast_path.enable(model, 32)
    assert Decoder(model, STOPS).complete(prompts, 8) == wanted


@pytest.mark.parametrize(("seed", "prefix_length"), [(0, 0), (1, 1), (2, 30)])
def test_with_an_adapter_any_prefix_and_a_cache_that_must_grow(seed, prefix_length, monkeypatch):
    monkeypatch.setattr("ascend_recipes.answers.generation.key_cache.SPARE_TOKENS", 2)
    monkeypatch.setattr("ascend_recipes.answers.generation.decoding._PADDING_WORTH_A_PASS", 1)
    reference, model = with_lora(tiny.model()).eval(), with_lora(tiny.model())
    fast_path.enable(model, 64)
    prompts = prompts_behind(prefix_length, seed)
    for some in (prompts, prompts[:1], prompts[:1] * 2):
        assert Decoder(model, STOPS).complete(some, 6) == [stock(reference, prompt, 6) for prompt in some]


def test_the_prefix_and_equal_prompts_are_computed_once_and_finished_rows_not_at_all():
    model = tiny.model()
    shapes = shapes_of_passes(model)
    lengths = [len(one.logprobs) for one in Decoder(model, STOPS).complete(prompts_behind(30), 20)]
    assert shapes[:2] == [(1, 30), (6, 14)]
    assert shapes[2:] == [(sum(length > step for length in lengths), 1) for step in range(1, max(lengths))]


def test_short_prompts_sit_out_the_start_of_a_long_one():
    model, rng = tiny.model().eval(), random.Random(0)
    prompts = [rng.choices(range(40, 512), k=length) for length in (5, 4, 100, 3, 5)]
    wanted = [stock(model, prompt, 1) for prompt in prompts]
    shapes = shapes_of_passes(model)
    assert Decoder(model, STOPS).complete(prompts, 1) == wanted
    assert shapes == [(1, 95), (5, 5)]


@pytest.mark.parametrize("plain", [False, True])
def test_the_models_own_sampling_settings_its_mode_and_the_random_state_play_no_part(plain):
    model, prompts = tiny.model(attention_dropout=0.5), prompts_behind(3)
    wanted = [stock(model.eval(), prompt, 6) for prompt in prompts]
    model.generation_config.update(do_sample=True, top_k=5, repetition_penalty=3.0, min_new_tokens=6)
    state, decoder = torch.get_rng_state(), Decoder(model.train(), STOPS, plain)
    assert decoder.complete(prompts, 6) == wanted
    decoder.complete(prompts, 2, Sampling(1.0))
    assert (model.training, model.generation_config.top_k) == (True, 5)
    assert torch.equal(state, torch.get_rng_state())


def test_samples_follow_the_models_probabilities_and_a_rows_seed_alone():
    model, prompts, sampling = tiny.model().eval(), prompts_behind(3), Sampling(0.7, top_k=4)
    decoder = Decoder(model, [0])
    drawn = Counter(one.ids[0] for one in decoder.complete(prompts[:1] * 2000, 1, sampling, list(range(2000))))
    top = (model(torch.tensor(prompts[:1])).logits[0, -1] / 0.7).topk(4)
    wanted = dict(zip(top.indices.tolist(), top.values.softmax(0).tolist(), strict=True))
    assert {token: times / 2000 for token, times in drawn.items()} == pytest.approx(wanted, abs=0.035)
    together = decoder.complete(prompts[:3], 5, sampling, [7, 8, 9])
    assert decoder.complete(prompts[2:3], 5, sampling, [9])[0].ids == together[2].ids


def test_a_rows_samples_outlast_other_rows_and_a_block_of_random_numbers(monkeypatch):
    decoder, prompts, seeds = Decoder(tiny.model(), STOPS), prompts_behind(3), list(range(7))
    alone = [decoder.complete([prompts[seed]], 12, Sampling(1.0), [seed])[0].ids for seed in seeds]
    assert len(set(map(len, alone))) > 2
    monkeypatch.setattr("ascend_recipes.answers.generation.decoding._DRAWN_AHEAD", 3)
    assert [one.ids for one in decoder.complete(prompts, 12, Sampling(1.0), seeds)] == alone


def test_an_answer_ends_where_the_models_positions_do():
    (written,) = Decoder(tiny.model(max_position_embeddings=12), [0]).complete([[50] * 9], 100)
    assert (len(written.ids), written.stopped) == (3, False)


def request(number, length, system=""):
    return Request(number, [1] * length, [{"role": "system", "content": system}])


@pytest.mark.parametrize("seed", range(20))
def test_batches_hold_each_request_once_and_keep_their_limits(seed):
    rng = random.Random(seed)
    requests = [request(n, rng.randint(1, 90), rng.choice("ab")) for n in range(rng.randint(0, 300))]
    batching = Batching(rng.randint(1, 8), rng.randint(50, 400))
    batches = list(batching.batches(requests, 10, 95))
    assert sorted(one.number for batch in batches for one in batch) == list(range(len(requests)))
    for batch in (batch for batch in batches if len(batch) > 1):
        longest = max(len(one.ids) for one in batch) + 10
        assert len(batch) <= batching.rows
        assert longest <= min(95, batching.tokens / len(batch))


def test_endless_requests_are_read_only_a_little_ahead_and_grouped_by_system_prompt():
    numbers = itertools.count()
    batch = next(Batching(4).batches((request(n, 1 + n % 7, "ab"[n % 2]) for n in numbers), 1, 100))
    assert (len(batch), len({one.system for one in batch})) == (4, 1)
    assert next(numbers) < 200


def test_the_confidence_counts_the_end_and_not_the_reasoning(tokenizer):
    asked = Request(0, tokenizer.encode("late"), [])
    for reasoning in ("", "<think>where</think>"):
        first, answer = tokenizer.encode(reasoning), tokenizer.encode("refund")
        written = Completion(first + answer, [-9.0] * len(first) + [-0.1] * (len(answer) + 1), stopped=True)
        read = read_completion(tokenizer, asked, written)
        assert (read.text, read.confidence) == ("refund", pytest.approx(math.exp(-0.1 * (len(answer) + 1))))


@pytest.mark.parametrize(("top_k", "top_p"), [(20, 0.95), (20, 0.3), (50, 0.01), (10_000, 0.2)])
def test_top_p_keeps_the_tokens_that_stock_keeps_and_leaves_the_confidence_alone(top_k, top_p):
    model, prompt = tiny.model().eval(), prompts_behind(3)[0]
    logits = model(torch.tensor([prompt])).logits[:, -1].detach()
    wanted = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, logits / 0.6))[0].softmax(0)
    written = Decoder(model, [0]).complete([prompt] * 2000, 1, Sampling(0.6, top_k, top_p), list(range(2000)))
    drawn = torch.bincount(torch.tensor([one.sampled_ids[0] for one in written]), minlength=len(wanted)) / 2000
    assert torch.equal(drawn > 0, wanted > 0)
    assert drawn.tolist() == pytest.approx(wanted.tolist(), abs=0.035)
    assert written[0].logprobs == pytest.approx([logits[0].log_softmax(0)[written[0].sampled_ids[0]].item()], abs=1e-4)


def test_a_high_limit_leaves_the_first_batches_whole_and_the_answers_as_they_are(tokenizer, monkeypatch):
    monkeypatch.setattr("ascend_recipes.answers.generation.local.FIRST_STAGE", 2)
    model, prompts = tiny.model().eval(), prompts_behind(3)
    wanted, shapes = [stock(model, prompt, 11) for prompt in prompts], shapes_of_passes(model)
    assert {one.stopped for one in wanted} == {True, False}
    local = LocalModel(Decoder(model, STOPS), tokenizer, Batching(tokens=6 * 19))
    answers = dict(local.answer([Request(number, ids, []) for number, ids in enumerate(prompts)], 11))
    assert [answers[number].ids[: len(one.ids)] for number, one in enumerate(wanted)] == [one.ids for one in wanted]
    assert [answers[number].stopped for number in range(7)] == [one.stopped for one in wanted]
    assert max(rows for rows, _ in shapes) == 6


def test_only_reasoning_is_sampled_and_the_same_in_any_order(tokenizer, monkeypatch):
    monkeypatch.setattr("ascend_recipes.answers.generation.local.FIRST_STAGE", 4)
    decoder = Decoder(tiny.model(), [0])
    requests = [Request(n, ids, [], thinking=[True, False, None][n % 3]) for n, ids in enumerate(prompts_behind(3)[:5])]
    likeliest = dict(LocalModel(decoder, tokenizer, Batching()).answer(requests, 12))
    for is_the_default, sampled in ((False, [0, 3]), (True, [0, 2, 3])):
        local = LocalModel(decoder, tokenizer, Batching(), reasoning=Reasoning(Sampling(1.0, 50), is_the_default))
        answers = dict(local.answer(requests, 12))
        assert [number for number in range(5) if answers[number].ids != likeliest[number].ids] == sampled
        alone = dict(replace(local, batching=Batching(rows=1)).answer(reversed(requests), 12))
        assert [alone[number].ids for number in range(5)] == [answers[number].ids for number in range(5)]
