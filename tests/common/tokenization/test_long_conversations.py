"""A long conversation costs work in proportion to its length, and gets the tokens of rendering every prompt whole."""

import json
import random

import pytest

from common.tokenization import history
from common.tokenization.encoder import Encoder
from common.tokenization.tokens import Tokens
from tests.common.tokenization.test_encoder import CHATML, DEEPSEEK, WITHOUT_CALLS, load, random_conversation
from tests.helpers import tiny
from tests.helpers.support import chat

CALL = {"type": "function", "function": {"name": "track", "arguments": {"id": 7}}}


def exchanges(count, answer="late"):
    return chat(*(text for number in range(count) for text in (f"where {number}", f"{answer} {number}")))


def exchanges_with_reasoning(count):
    return exchanges(count, "<think>\nmy order\n</think>\n\nlate")


def tool_steps(count):
    step = [
        {"role": "assistant", "content": "", "reasoning_content": "my order", "tool_calls": [CALL]},
        {"role": "tool", "content": "late"},
    ]
    question, answer = chat("where", "late")["messages"]
    return {"messages": [question, *step * count, answer, question, answer]}


def encode_whole(encoder, record, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(history, "_SHORT_HISTORY", 10**9)
        return encoder.encode(json.dumps(record))


@pytest.mark.parametrize(
    ("name", "conversation", "max_length"),
    [
        ("qwen3", exchanges_with_reasoning, 512),
        ("qwen2_5", exchanges, 32_768),
        ("qwen3", tool_steps, 32_768),
        ("deepseekv3", tool_steps, 32_768),
    ],
)
def test_four_times_the_turns_take_about_four_times_the_work(name, conversation, max_length, monkeypatch):
    tokenizer, characters = load(name), []
    render, encode_segment = tokenizer.apply_chat_template, Tokens.encode_segment

    def counting_render(*arguments, **options):
        text = render(*arguments, **options)
        characters.append(len(text))
        return text

    def counting_encode(self, segment):
        characters.append(len(segment))
        return encode_segment(self, segment)

    def work(count):
        characters.clear()
        Encoder(tokenizer, max_length).encode(json.dumps(conversation(count)))
        return sum(characters)

    monkeypatch.setattr(tokenizer, "apply_chat_template", counting_render)
    monkeypatch.setattr(Tokens, "encode_segment", counting_encode)
    assert work(160) < 5 * work(40)  # the square would be 16


@pytest.mark.parametrize("name", [*CHATML, *DEEPSEEK])
def test_a_window_changes_no_token(name, monkeypatch):
    monkeypatch.setattr(history, "_SHORT_HISTORY", 2)
    monkeypatch.setattr(history, "_SPARE_MESSAGES", 1)
    for seed, max_length in enumerate([100_000, 100_000, 600]):
        rng, encoder = random.Random(seed), Encoder(load(name), max_length)
        record, *others = (random_conversation(rng, seed == 1 and name not in WITHOUT_CALLS) for _ in range(4))
        record["messages"] += [m for other in others for m in other["messages"] if m["role"] != "system"]
        assert encoder.encode(json.dumps(record)) == encode_whole(encoder, record, monkeypatch)


def test_a_tool_response_that_the_user_sends_is_no_new_question(monkeypatch):
    record, encoder = exchanges_with_reasoning(30), Encoder(load("qwen3"), 100_000)
    for message in record["messages"][2:54:2]:
        message["content"] = f"<tool_response>\n{message['content']}\n</tool_response>"
    assert encoder.encode(json.dumps(record)) == encode_whole(encoder, record, monkeypatch)


@pytest.mark.parametrize(
    "heading",
    ["{{ loop.index }}", "{{ 'long' if messages|length > 50 }}", "{{ 'think' if loop.first and enable_thinking }}"],
    ids=["numbers its turns", "rewrites all turns", "rewrites the first turn"],
)
def test_a_template_that_looks_far_back_gets_its_own_prompts(heading, monkeypatch):
    tokenizer, record = tiny.tokenizer(), exchanges(30)
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'user' %}"
        + heading
        + "{% endif %}{{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    record["messages"][45]["reasoning_content"] = "my order"
    encoder = Encoder(tokenizer, 100_000)
    assert encoder.encode(json.dumps(record)) == encode_whole(encoder, record, monkeypatch)
