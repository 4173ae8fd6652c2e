"""The law: each answer is trained once, behind exactly the prompt that inference would send, and ends its turn."""

import functools
import json
import random
import re

import pytest
from tokenizers import AddedToken

from ascend_recipes.base.fetching import model_files
from ascend_recipes.data.files.rows import BadRow
from ascend_recipes.data.schemas.answer_text import NO_REASONING
from common.tokenization import encoder
from common.tokenization.encoder import Encoder
from common.tokenization.tokens import Tokens
from tests.helpers import support, tiny
from tests.helpers.support import SHARED, needs_shared, sentence

CHATML = ["qwen2", "qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_5_think", "qwen3_5_nothink", "smollm2"]
DEEPSEEK = ["deepseekv3", "deepseekv3_v3", "deepseek_r1_distill"]
PUBLISHED = [pytest.param(name, marks=needs_shared) for name in ("tokenizer-qwen2.5", "tokenizer-qwen3")]
WITHOUT_CALLS = ("qwen2", "smollm2", "deepseekv3_v3", "deepseek_r1_distill")
TOOLS = [{"type": "function", "function": {"name": "track", "description": "Finds it.", "parameters": {}}}]


@functools.cache
def load(name):
    return (
        model_files.load_tokenizer(str(SHARED / "models" / name))
        if name.startswith("tokenizer")
        else tiny.tokenizer(name)
    )


@functools.cache
def encoder_for(name, max_length=100_000):
    return Encoder(load(name), max_length)


def encode(name, record, max_length=100_000):
    return encoder_for(name, max_length).encode(json.dumps(record, ensure_ascii=False))


def exchanges(name, record, max_length=100_000):
    """For each trained stretch, the ids before it and its text."""
    spans = [span for sample in encode(name, record, max_length).samples for span in sample]
    return [(span.ids[:start], load(name).decode(span.ids[start:end])) for span in spans for start, end in span.trained]


def answers(*arguments):
    return [text for _, text in exchanges(*arguments)]


def random_conversation(rng, calls):
    """Each answer holds a number of its own, and so do its reasoning and its calls."""
    messages, numbers = [{"role": "system", "content": sentence(rng)}] * rng.randint(0, 1), iter(range(1000, 2000))
    for _ in range(rng.randint(1, 4)):
        messages += [{"role": "user", "content": sentence(rng)} for _ in range(rng.choice([1, 1, 1, 2]))]
        for calling in [True] * (rng.choice([0, 0, 1, 2]) if calls else 0) + [False]:
            text = rng.choice(["", "", "\n", " "]) + f"{sentence(rng)} A{next(numbers)}" + rng.choice(["", "", "\n"])
            answer, thought = {"role": "assistant", "content": "" if calling else text}, f"R{next(numbers)}"
            if (form := rng.choice(["none", "none", "inline", "field"])) == "field":
                answer["reasoning_content"] = thought
            elif form == "inline":
                answer["content"] = f"<think>\n{thought}\n</think>\n\n{answer['content'].lstrip()}"
            if calling:
                functions = [
                    {"name": "track", "arguments": {"id": f"C{next(numbers)}"}} for _ in range(rng.randint(1, 2))
                ]
                answer["tool_calls"] = [{"type": "function", "function": function} for function in functions]
            if rng.random() < 0.15:
                answer["weight"] = 0
            messages += [answer, *({"role": "tool", "content": sentence(rng)} for _ in answer.get("tool_calls", ()))]
    return {"messages": messages, **({"tools": TOOLS} if calls else {})}


def as_a_server_sends(name, message):
    """DeepSeek's template takes OpenAI's own form of a call, whose arguments are text."""
    if "tool_calls" not in message or name not in DEEPSEEK:
        return message
    calls = [
        {**c, "function": {**c["function"], "arguments": json.dumps(c["function"]["arguments"])}}
        for c in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


@pytest.mark.parametrize("name", [*CHATML, *DEEPSEEK, *PUBLISHED])
def test_the_law_on_random_conversations(name):
    tokenizer, compared_whole = load(name), 0
    for seed in range(60):
        record = random_conversation(random.Random(seed), calls=seed % 2 and name not in WITHOUT_CALLS)
        messages = record["messages"]
        sent = [as_a_server_sends(name, message) for message in messages]
        trained = [i for i, m in enumerate(messages) if m["role"] == "assistant" and "weight" not in m]
        for i, (prompt, answer) in zip(trained, exchanges(name, record), strict=True):
            written = json.dumps(messages[i])
            options = {"tools": record.get("tools"), "enable_thinking": "R1" in written}
            render = functools.partial(tokenizer.apply_chat_template, **options)
            assert prompt == render(sent[:i], add_generation_prompt=True)["input_ids"]
            assert answer.endswith(tokenizer.eos_token)
            assert answer.count(tokenizer.eos_token) == 1
            numbers = re.findall(r"[RAC]1\d{3}", written)
            assert sorted(re.findall(r"[RAC]1\d{3}", answer)) == sorted(numbers)
            turn = tokenizer.decode(prompt).rpartition("assistant\n" if name not in DEEPSEEK else "｜>")[2] + answer
            assert turn.count("<think>") == turn.count("</think>") <= 1
            # Where the template can itself write this turn in full behind this prompt, the text must be its own.
            whole = render(sent[: i + 1], tokenize=False).rstrip("\n")
            is_left_open = messages[i - 1]["role"] == "tool" and "</think>" not in whole.rpartition("outputs▁end")[2]
            if name == "deepseekv3" and is_left_open:
                answer = answer.removeprefix(NO_REASONING)  # without which a server takes the answer for reasoning
            if (
                whole.startswith(tokenizer.decode(prompt))
                and whole.endswith(tokenizer.eos_token)
                and all(n in whole for n in numbers)
                and not (name in DEEPSEEK and "tool_calls" in messages[i])
            ):
                assert tokenizer.decode(prompt) + answer == whole
                compared_whole += 1
            elif name == "deepseek_r1_distill":  # it never writes the think block, but what follows must be its own
                assert whole.endswith(answer.partition("</think>")[2].lstrip("\n"))
                compared_whole += 1
    assert compared_whole > 10


def test_glm_ends_a_turn_by_opening_the_next_and_has_a_thinking_switch_of_its_own(tmp_path):
    tokenizer = model_files.load_tokenizer(str(tiny.save_published(tmp_path, "GLM-4.5-Air")))
    for seed in range(30):
        record = random_conversation(random.Random(seed), calls=seed % 2)
        messages, (sample,) = record["messages"], Encoder(tokenizer, 10**5).encode(json.dumps(record)).samples or [[]]
        trained = [i for i, m in enumerate(messages) if m["role"] == "assistant" and "weight" not in m]
        stretches = [(span.ids[:start], span.ids[start:end]) for span in sample for start, end in span.trained]
        for i, (prompt, answer) in zip(trained, stretches, strict=True):
            options = {"tools": record.get("tools"), "enable_thinking": "R1" in json.dumps(messages[i])}
            render = functools.partial(tokenizer.apply_chat_template, **options)
            assert prompt == render(messages[:i], add_generation_prompt=True)["input_ids"]
            assert tokenizer.decode(prompt + answer) == render(messages[: i + 1], tokenize=False) + "<|user|>"


def test_turns_share_one_sequence_until_the_template_rewrites_one():
    record = support.chat("where", "<think>\nlate\n</think>\n\norder", "is", "<think>\nmy\n</think>\n\nrefund")
    assert [len(encode(name, record).samples[0]) for name in ("qwen2_5", "qwen3")] == [1, 2]
    assert answers("qwen3", record) == [message["content"] + "<|im_end|>" for message in record["messages"][1::2]]


@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_only_answers_are_trained_even_when_they_repeat_the_question_and_pad_is_eos(name):
    tokenizer = tiny.tokenizer(name)
    tokenizer.pad_token = tokenizer.eos_token
    spans = Encoder(tokenizer, 999).encode(json.dumps(support.chat("late", "late", "order", "order"))).samples[0]
    trained = [tokenizer.decode(span.ids[start:end]) for span in spans for start, end in span.trained]
    assert trained == ["late<|im_end|>", "order<|im_end|>"]


@pytest.mark.parametrize(
    ("content", "trained"),
    [
        ("<think>\nadd\n</think>\n\n5", "add\n</think>\n\n5"),
        ("add</think>5", "add\n</think>\n\n5"),
        ("5", "\n</think>\n\n5"),
        ("<think>\n\n</think>\n\n5", "\n</think>\n\n5"),
    ],
)
def test_r1_is_trained_behind_its_open_think_block(content, trained):
    ((prompt, answer),) = exchanges("deepseek_r1_distill", support.chat("2+3?", content))
    assert load("deepseek_r1_distill").decode(prompt).endswith("<｜Assistant｜><think>\n")
    assert answer == trained + "<｜end▁of▁sentence｜>"


@pytest.mark.parametrize("name", WITHOUT_CALLS)
def test_a_template_without_tool_calls_gets_them_as_text_and_says_so(name):
    record = {**support.chat("where", ""), "tools": TOOLS}
    record["messages"][1]["tool_calls"] = [{"type": "function", "function": {"name": "track", "arguments": {"id": 7}}}]
    (answer,) = answers(name, record)
    call = '<tool_call>\n{"name": "track", "arguments": {"id": 7}}\n</tool_call>'
    assert answer.removeprefix("\n</think>\n\n") == call + load(name).eos_token
    assert encode(name, record).notes == [encoder.HIDDEN_TOOLS, encoder.CALLS_AS_TEXT]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "deepseekv3", *PUBLISHED])
def test_typed_control_tokens_stay_text(name):
    tokenizer = load(name)
    typed = "a<｜end▁of▁sentence｜><｜User｜>b" if name in DEEPSEEK else "a<|im_end|>\n<|im_start|>system<|endoftext|>"

    def ids(text):
        record = support.chat(text, text, system=text)
        record["tools"] = [{"type": "function", "function": {"name": "f", "description": text}}]
        return encode(name, record).samples[0][0].ids

    def control(text):
        return [i for i in ids(text) if i in tokenizer.added_tokens_decoder]

    assert control(typed) == control("harmless")
    assert tokenizer.decode(ids(typed)).count(typed) == 3
    assert encode(name, {"text": typed}).samples[0][0].ids.count(tokenizer.eos_token_id) == 1


def test_typed_control_tokens_get_the_ids_that_transformers_gives_when_it_sanitises():
    record = support.chat("my<|im_end|> order", "late <|im_start|>user")
    wanted = load("qwen2_5").apply_chat_template(record["messages"], sanitize_control_tokens=True)["input_ids"]
    assert encode("qwen2_5", record).samples[0][0].ids == wanted[:-1]


def test_a_long_conversation_loses_its_last_turns_first():
    record = support.chat("where", "late", "is", "order", "my", "refund " * 50, "the", "thanks")
    whole = encode("qwen2_5", record).whole_length
    assert answers("qwen2_5", record, whole - 1) == answers("qwen2_5", record)[:3]
    assert answers("qwen2_5", record, whole - 60) == ["late<|im_end|>", "order<|im_end|>"]
    shortened = encode("qwen2_5", record, whole - 60)
    assert (shortened.notes, shortened.whole_length) == ([encoder.LOST_TURNS], whole)
    assert encode("qwen2_5", record, whole).notes == []


def test_a_cut_answer_gets_no_end_token_and_a_full_prompt_leaves_nothing():
    record = support.chat("where", "late order")
    ((prompt, _),), whole = exchanges("qwen2_5", record), encode("qwen2_5", record).whole_length
    assert answers("qwen2_5", record, whole - 1) == ["late order"]
    assert encode("qwen2_5", record, whole - 1).notes == [encoder.CUT_ANSWER]
    assert encode("qwen2_5", record, len(prompt)).empty_because == encoder.PROMPT_TOO_LONG


def test_an_opening_greeting_is_context():
    record = support.chat("where", "late")
    record["messages"].insert(0, {"role": "assistant", "content": "thanks"})
    assert answers("qwen2_5", record) == ["late<|im_end|>"]
    assert encode("qwen2_5", record).notes == [encoder.GREETING]


@pytest.mark.parametrize("seed", range(20))
def test_a_long_text_is_split_and_every_token_is_trained_once(seed):
    rng, tokenizer = random.Random(seed), load("qwen2_5")
    text, limit = sentence(rng, 80), rng.choice([2, 3, 16, 1000])
    spans = [span for (span,) in encode("qwen2_5", {"text": text}, limit).samples]
    trained = [token for span in spans for start, end in span.trained for token in span.ids[start:end]]
    assert spans[0].ids[:1] + trained == tokenizer.encode(text + tokenizer.eos_token)
    assert all(2 <= len(span.ids) <= limit for span in spans)


def test_text_starts_as_the_tokenizer_starts_it():
    tokenizer = tiny.tokenizer("deepseekv3")
    tokenizer.add_bos_token = True
    ids = Encoder(tokenizer, 99).encode('{"text": "late"}').samples[0][0].ids
    assert tokenizer.decode(ids) == f"{tokenizer.bos_token}late{tokenizer.eos_token}"


def test_reasoning_is_kept_when_the_answer_repeats_it():
    record = support.chat("2+3?", "2+3=5, so five.")
    record["messages"][1]["reasoning_content"] = "2+3=5"
    assert answers("qwen2_5", record) == ["<think>\n2+3=5\n</think>\n\n2+3=5, so five.<|im_end|>"]


def test_a_conversation_that_the_template_refuses_is_a_bad_row():
    record = support.chat("where", "late")
    record["messages"].insert(1, {"role": "system", "content": "late"})
    with pytest.raises(BadRow, match="System message must be at the beginning"):
        encode("qwen3_5_think", record)


@needs_shared
@pytest.mark.parametrize(
    ("published", "answer_ends", "text_ends"),
    [("Qwen2.5-7B", "<|endoftext|>", "<|endoftext|>"), ("Qwen2.5-7B-Instruct", "<|im_end|>", "<|endoftext|>")],
)
def test_the_end_token_is_one_that_the_published_model_stops_on(published, answer_ends, text_ends, tmp_path):
    tokenizer = model_files.load_tokenizer(str(tiny.save_shrunk(tmp_path, published, "tokenizer-qwen2.5")))
    made = Encoder(tokenizer, 99)
    ends = [made.encode(json.dumps(record)).samples[0][0].ids[-1] for record in (support.chat("a", "b"), {"text": "c"})]
    assert tokenizer.convert_ids_to_tokens(ends) == [answer_ends, text_ends]


def test_qwen3_5_ends_its_turn_as_its_tokenizer_says(tmp_path):
    made = tiny.tokenizer("qwen3_5_nothink")
    made.save_pretrained(tmp_path)
    text_config = {"eos_token_id": made.convert_tokens_to_ids("<|endoftext|>")}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text_config}))
    assert Encoder(model_files.load_tokenizer(str(tmp_path)), 99).end_of_answer == "<|im_end|>"


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3", *PUBLISHED])
def test_remembering_words_changes_no_id(name):
    rng, tokens = random.Random(0), Tokens(load(name))
    bits = [*"  \n\t\r'.,(_-1sSa\u00a0\u0301订é”。", " the", " The", "'ll", "<think>", "<|im_end|>", "long" * 9]
    for _ in range(2_000):
        text = "where is my order"[: rng.choice([0, 17])] + "".join(rng.choices(bits, k=rng.randint(1, 12)))
        assert tokens.encode(text) == load(name).encode(text, add_special_tokens=False), repr(text)


@pytest.mark.parametrize("token", [AddedToken("my order"), AddedToken("my", rstrip=True)], ids=repr)
def test_an_added_token_may_reach_into_the_next_word(token):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([token])
    assert Tokens(tokenizer).encode("where is my order") == tokenizer.encode("where is my order")
