"""Labels and JSON from a model in this process, against stock transformers."""

import json
import math
import random
from unittest import mock

import pytest
import torch

from ascend_recipes.answers.generation.answers import Request
from ascend_recipes.answers.generation.decoding import Completion, Decoder
from ascend_recipes.answers.generation.local import Batching, LocalModel
from ascend_recipes.answers.holding import label_search
from ascend_recipes.answers.holding.held_model import AnswerTokens, HeldModel
from ascend_recipes.answers.holding.json_mask import JsonMasks
from ascend_recipes.answers.holding.label_search import Branch, Detail, LabelSearch
from ascend_recipes.data.answer_sets.answer_set import AnswerSet
from ascend_recipes.fast import fast_path
from common.tokenization.encoder import Encoder, Tokenization
from tests.data.test_answer_sets import random_object, schema_of
from tests.helpers import support, tiny

LABELS = ("refund", "refund late", "refund late order", "parcel", "退款", "a<|im_end|>b")


def held(model, tokenizer, answer_set, plain=False, batching=None, closes_reasoning=True, **options):
    decoder = Decoder(model, [tokenizer.eos_token_id], plain)
    tokens = AnswerTokens(answer_set, Tokenization(tokenizer), closes_reasoning)
    return HeldModel(LocalModel(decoder, tokenizer, batching or Batching(4)), tokens, **options)


def asked(tokenizer, count, seed=0, closes_reasoning=True):
    rng, encoder = random.Random(seed), Encoder(tokenizer, 999, closes_reasoning=closes_reasoning)
    chats = [support.chat(support.sentence(rng, 3), system="where is my order") for _ in range(count)]
    return [Request(number, encoder.prompt(chat), chat["messages"]) for number, chat in enumerate(chats)]


def sharpened(family="qwen2", **changes):
    """A random model whose probabilities differ enough for some branches to be negligible."""
    model = tiny.model(family, **changes).eval()
    model.lm_head.weight.data *= 30
    return model


def stock_logprob(model, prompt, ids):
    with torch.no_grad():
        logprobs = model(torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return logprobs[range(len(ids)), list(ids)].sum().item()


def assert_as_stock(answers, requests, model, of_label):
    assert answers.keys() == {request.number for request in requests}
    for request in requests:
        logprobs = torch.tensor([stock_logprob(model, request.ids, ids) for ids in of_label.values()])
        best, second = (list(of_label)[index] for index in logprobs.topk(2).indices)
        answer = answers[request.number]
        assert answer.text == best
        is_negligible = logprobs.softmax(0).topk(2).values[1] < 0.002
        assert answer.runner_up in (of_label.keys() - {best} if is_negligible else {second})
        assert answer.confidence == pytest.approx(logprobs.softmax(0).max().item(), abs=1e-3)


@pytest.mark.parametrize(
    ("family", "changes", "plain", "batching"),
    [
        ("qwen2", {}, False, None),
        ("qwen2", {}, False, Batching(4, tokens=8)),  # the cache is emptied again and again
        ("qwen2", {}, True, None),
        ("qwen3_moe", tiny.QWEN_EXPERTS, False, None),
        ("deepseek_v2", tiny.DEEPSEEK, False, None),
        ("qwen3_5_text", tiny.LINEAR_ATTENTION | {"num_hidden_layers": 3}, False, None),
        ("mistral", {"sliding_window": 8}, False, None),
    ],
)
def test_labels_and_confidences_are_those_of_one_label_at_a_time(family, changes, plain, batching):
    tokenizer, model = tiny.tokenizer(), sharpened(family, **changes)
    fast_path.enable(model, 99, plain)
    answerer, requests = held(model, tokenizer, AnswerSet(LABELS), plain, batching), asked(tokenizer, 10)
    requests.append(Request(10, requests[0].ids, []))
    answers = dict(answerer.answer(requests, 1))
    fast_path.disable(model)
    assert_as_stock(answers, requests, model, answerer.tokens.of_label)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "deepseekv3", "glm4moe"])
@pytest.mark.parametrize("closes_reasoning", [True, False])
def test_a_label_has_the_tokens_that_it_was_trained_with(template, closes_reasoning):
    tokenizer = tiny.tokenizer(template)
    tokens = AnswerTokens(AnswerSet(LABELS), Tokenization(tokenizer), closes_reasoning)
    for label in LABELS:
        line = json.dumps(support.chat("late", label), ensure_ascii=False)
        (span,) = Encoder(tokenizer, 999, closes_reasoning=closes_reasoning).encode(line).samples[0]
        assert span.ids[span.trained[0][0] :] == [*tokens.opening, *tokens.of_label[label]]
        assert tokens.of_label[label].count(tokenizer.eos_token_id) == 1


def searched(paths, logprob_of, detail, expected=()):
    """Run a search on a made-up model. Return it, and how many tokens it asked for."""
    search, tokens = LabelSearch((0,), Branch.tree_of({path: str(path) for path in paths}), detail, expected), 0
    while lookups := search.next_lookups():
        tokens += sum(len({before for before, _ in one.wanted}) for one in lookups)
        search.take([[logprob_of(one.answer[:before], token) for before, token in one.wanted] for one in lookups])
    return search, tokens


@pytest.mark.parametrize("seed", range(40))
def test_skipping_branches_changes_neither_the_order_nor_the_confidence(seed):
    rng = random.Random(seed)
    paths = sorted({(*rng.choices(range(1, 5), k=rng.randint(1, 4)), 0) for _ in range(rng.randint(5, 60))})

    def logprob_of(before, token):
        own = random.Random(f"{seed}{before}")
        return torch.tensor([own.gauss(0, 1 + seed % 8) for _ in range(6)]).log_softmax(0)[token].item()

    exact = {str(path): sum(logprob_of(path[:n], path[n]) for n in range(len(path))) for path in paths}
    ranking, expected = sorted(exact, key=exact.get, reverse=True), rng.choice(paths)
    search = searched(paths, logprob_of, Detail.RUNNER_UP, expected)[0]
    assert search.best() == ranking[0]
    is_negligible = math.exp(exact[ranking[1]]) < 0.002 * sum(map(math.exp, exact.values()))
    assert search.runner_up() in (ranking[1:] if is_negligible else ranking[1:2])
    assert search.confidence() == pytest.approx(
        math.exp(exact[ranking[0]]) / sum(map(math.exp, exact.values())), abs=1e-3
    )
    assert search.logprobs[str(expected)] == pytest.approx(exact[str(expected)])
    assert searched(paths, logprob_of, Detail.BEST)[0].best() == ranking[0]


def test_a_choice_goes_by_the_tokens_that_tell_a_label_from_the_others():
    tree = Branch.tree_of({(1, 5, 5, 5, 0): "long", (2, 0): "short", (2, 3, 0): "longer"}).up_to_the_choice()
    search = LabelSearch((0,), tree, Detail.CHOICE)
    while lookups := search.next_lookups():
        search.take([[math.log({1: 0.6, 2: 0.4}.get(token, 0.5)) for _, token in one.wanted] for one in lookups])
    assert search.logprobs == pytest.approx({"long": math.log(0.6)})  # whole, it would have lost to "short"


def test_five_hundred_labels_cost_a_sure_model_little_more_than_five():
    def cost(labels):
        paths = [(1 + n % 50, 100 + n, 7, 7, 0) for n in range(labels)]

        def logprob_of(before, token):
            lowest = min(path[len(before)] for path in paths if path[: len(before)] == before)
            if before and before[0] != 1:  # off its own answer, it finds every token unlikely
                return -9
            return -1e-4 if token == lowest else -12 - (token - lowest) / 2

        return searched(paths, logprob_of, Detail.RUNNER_UP)[1]

    assert cost(500) <= cost(5) + 2


def test_a_search_that_runs_out_of_tokens_gives_a_label_and_understates_its_confidence(monkeypatch):
    monkeypatch.setattr(label_search, "_MOST_TOKENS_FOR_CONFIDENCE", 20)
    paths = [(n, 7, 0) for n in range(1, 101)]
    search, tokens = searched(paths, lambda before, token: -1 if before else -math.log(100), Detail.RUNNER_UP)
    assert tokens < 30
    assert 0 < search.confidence() < 1 / 100


def test_a_label_follows_the_models_own_reasoning():
    tokenizer, model = tiny.tokenizer("qwen3"), sharpened()
    answerer, (request,) = held(model, tokenizer, AnswerSet(LABELS), may_reason=True), asked(tokenizer, 1, 0, False)
    reasoning = tokenizer.encode("<think>\nlate\n</think>\n\n")
    written = Completion([*reasoning, *tokenizer.encode("no label")], [0], stopped=True)
    with mock.patch.object(Decoder, "complete", return_value=[written]):
        answers = dict(answerer.answer([request], 20))
    assert answers[0].reasoning == "late"
    assert_as_stock(answers, [Request(0, request.ids + reasoning, [])], model, answerer.tokens.of_label)


@pytest.mark.parametrize("plain", [False, True])
def test_a_random_model_writes_json_of_the_schema(plain):
    tokenizer = tiny.tokenizer()
    answer_set = schema_of([{"team": ["late", "退款"][n % 2], "urgent": n % 3 == 0} for n in range(30)])
    model = tiny.model().eval()
    spaces = [token for token in range(len(tokenizer)) if tokenizer.decode(token).isspace()]
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(spaces), -99))
    answers = dict(held(model, tokenizer, answer_set, plain).answer(asked(tokenizer, 6), 50))
    assert len(answers) == 6
    assert all(answer.stopped and answer_set.allows(answer.text) for answer in answers.values())
    assert all(answer.confidence < 1e-6 for answer in answers.values())  # its own, and not the masked one


@pytest.mark.parametrize("seed", range(10))
def test_the_mask_allows_every_trained_answer_in_its_own_order_and_spacing(seed):
    rng, tokenizer = random.Random(seed), tiny.tokenizer()
    values = [random_object(rng) for _ in range(30)]
    masks = JsonMasks(schema_of(values).schema, tokenizer, [tokenizer.eos_token_id])
    for value in values:
        text = json.dumps(value, ensure_ascii=False, indent=rng.choice([None, 2]))
        mask = masks.new()
        assert all(map(mask.accepts, [*tokenizer.encode(text), tokenizer.eos_token_id])), text
    assert not all(map(masks.new().accepts, tokenizer.encode('{"other": 1}')))
