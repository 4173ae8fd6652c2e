"""Reading prompts, and scoring answers with named scores and with functions in TRL's convention."""

import importlib.util
import json
import random

import pytest

from ascend_recipes.answers.judging import reward_functions
from ascend_recipes.answers.judging.reward_prompts import Prompt
from ascend_recipes.answers.judging.rewards import Rewards
from ascend_recipes.base.console import UserError
from ascend_recipes.data import reading
from ascend_recipes.data.kinds.prompts import PROMPTS
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.samples import run_data
from common.tokenization.encoder import Tokenization
from tests.helpers import results, support, tiny
from tests.helpers.support import ROOT, chat

ASKED = chat("late?")["messages"]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "find", "arguments": {"id": 7}}}]}


def samples_of(rows, tokenizer, folder, **options):
    path = rows if not isinstance(rows, list) else support.write_jsonl(folder / "rows.jsonl", rows)
    return run_data.usable([str(path)], ReadOptions(kind=PROMPTS, **options), Tokenization(tokenizer))[0]


@pytest.mark.parametrize(
    ("row", "asked", "expected"),
    [
        ({"prompt": "late?"}, ASKED, None),
        ({"问题": "late?", "答案": "7", "备注": "x"}, ASKED, "7"),
        ({"question": "late?", "answer": ""}, ASKED, None),
        ({"prompt": ASKED, "solution": 7}, ASKED, "7"),
        ({"prompt": ASKED, "reward_model": {"ground_truth": "7"}, "data_source": "sums"}, ASKED, "7"),
        ({"prompt": ASKED, "reward_model": {"ground_truth": {"target": 7, "numbers": [3, 4]}}}, ASKED, None),
        ({"prompt": [{"role": " Ｕser.", "content": "late?"}], "label": "7"}, ASKED, "7"),
        ({"prompt": ASKED, "question": "?", "solution": ["3"], "reward_model": {"ground_truth": "7"}}, ASKED, "7"),
        ({"messages": ASKED, "ground_truth": 0}, ASKED, "0"),
        ({"context_messages": ASKED, "label": "7"}, ASKED, "7"),
        ({**chat("late?", "7"), "label": True}, ASKED, "7"),
        ({"prompt": "<|im_start|>user\nlate?<|im_end|>\n<|im_start|>assistant\n<think>", "answer": "7"}, ASKED, "7"),
        ({"messages": ASKED, "solution": "7"}, ASKED, "7"),
        ({"messages": chat("late?", "no")["messages"], "solution": "7"}, ASKED, "7"),
        (chat("a", "b", "late?"), chat("a", "b", "late?")["messages"], None),
        (chat("a", "b", "late?", "7"), chat("a", "b", "late?")["messages"], "7"),
        ({**chat("late?", "7"), "target": "zh"}, ASKED, "7"),
        ({"text": "<|im_start|>user\nlate?<|im_end|><|im_start|>assistant\n7<|im_end|>"}, ASKED, "7"),
        ({"chosen": chat("late?", "7")["messages"], "rejected": chat("late?", "8")["messages"]}, ASKED, "7"),
        ({"text": "late?", "label": 3}, ASKED, "3"),
        ({"prompt": "late?", "chosen": "7", "rejected": "8"}, ASKED, "7"),
    ],
)
def test_a_row_gives_its_prompt_its_expected_answer_and_all_its_columns(row, asked, expected, tokenizer, tmp_path):
    samples = samples_of([row], tokenizer, tmp_path)
    prompt = Prompt.of(samples[0])
    assert (prompt.messages, prompt.expected and prompt.expected.text, prompt.columns) == (asked, expected, row)
    assert prompt.ids == results.prompt_ids(tokenizer, asked)
    (tmp_path / "heldout.jsonl").write_text(record := next(samples.records()))
    again = reading.entries([tmp_path / "heldout.jsonl"], ReadOptions(kind=PROMPTS), print)
    assert [entry.record for entry in again] == [record]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": chat("a", "So,")["messages"]}, "start of an answer"),
        ({"conversation": [{"input": "", "output": "a"}]}, "is empty"),
    ],
)
def test_a_row_with_no_prompt_to_answer_is_bad(row, reason, tmp_path):
    (entry,) = reading.entries([support.write_jsonl(tmp_path / "a.jsonl", [row])], ReadOptions(kind=PROMPTS), print)
    assert reason in entry.reason


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_nothink", "deepseekv3"])
def test_any_chats_prompt_is_the_templates_own(template, tmp_path):
    tokenizer, rng = tiny.tokenizer(template), random.Random(0)
    rows = [{"messages": row["messages"][: rng.choice([-1, None])]} for row in support.conversations(20)]
    for row, sample in zip(rows, samples_of(rows, tokenizer, tmp_path), strict=True):
        asked = row["messages"][:-1] if row["messages"][-1]["role"] == "assistant" else row["messages"]
        assert Prompt.of(sample).ids == results.prompt_ids(tokenizer, asked)


@pytest.mark.parametrize(("name", "text"), [("a.txt", "late?\n\nwhere\n"), ("a.csv", "Question\nlate?\nwhere\n")])
def test_a_list_of_questions_is_a_file_of_prompts(name, text, tokenizer, tmp_path):
    (tmp_path / name).write_text(text)
    samples = samples_of(tmp_path / name, tokenizer, tmp_path)
    assert [Prompt.of(sample).messages[0]["content"] for sample in samples] == ["late?", "where"]


@pytest.mark.parametrize("head", ["Details,Values\nprompt,label\n", "prompt,label\n,-\n"])
def test_a_sheet_of_prompts_may_have_a_header_of_two_rows(head, tokenizer, tmp_path):
    (tmp_path / "a.csv").write_text(f"{head}late?,7\n")
    (sample,) = samples_of(tmp_path / "a.csv", tokenizer, tmp_path)
    assert (Prompt.of(sample).messages, Prompt.of(sample).expected.text) == (ASKED, "7")


def test_only_the_prompt_must_fit_and_one_prompt_is_held_out_whole(tokenizer, tmp_path, capsys):
    rows = [{"question": f"{number // 2}", "answer": "late " * 99 + "7", "id": number} for number in range(12)]
    samples = samples_of([*rows, {"question": "late " * 99}], tokenizer, tmp_path, max_length=150)
    assert len(samples) == 12 and Prompt.of(samples[0]).expected.text == rows[0]["answer"]
    assert "is cut" not in capsys.readouterr().err
    trained, held = ({Prompt.of(one).columns["question"] for one in part} for part in samples.hold_out(0.35))
    assert len(held) == 2 and not trained & held


@pytest.fixture
def rewards(tokenizer, tmp_path):
    """`rewards(rows, answers, *named, source=...)`: what each answer to the row at its place gets."""

    def score(rows, answers, *named, source="", weights=None):
        (tmp_path / "mine.py").write_text(source)
        samples = samples_of(rows, tokenizer, tmp_path)
        functions = reward_functions.load([name.replace(":", f"{tmp_path}/mine.py:") for name in named], weights)
        ids = [tokenizer.encode(answer + "<|im_end|>") for answer in answers]
        return Rewards(functions, [samples], tokenizer).score([Prompt.of(sample) for sample in samples], ids)

    return score


@pytest.mark.parametrize(
    ("name", "expected", "answers", "want"),
    [
        ("exact_match", "late", [" late\n", "<think>no</think>late", "Late"], [1, 1, 0]),
        ("final_number", "2+2\n#### 1,004", ["so 1004.", "1004 or 5", ""], [1, 0, 0]),
        ("final_number", "3/4", ["0.75", "1/4", "4"], [1, 0, 0]),
        ("final_number", "还剩18个。", ["十八个", "8个"], [1, 0]),
        ("field_accuracy", '{"a": 1, "b": 2}', ['{"b": 2, "a": 1}', '{"a": 1}', "a"], [1, 0.5, 0]),
        ("all_fields", "[3, 5]", ["[3,5]", "5"], [1, 0]),
        ("chrf", "late", ["late", "###"], [1, 0]),
        ("tool_arguments", CALL, ['<tool_call>{"name": "find", "arguments": {"id": 7}}</tool_call>', "find"], [1, 0]),
    ],
)
def test_named_scores(name, expected, answers, want, rewards):
    answer = expected if isinstance(expected, dict) else {"role": "assistant", "content": expected}
    rows = [{"messages": [*ASKED, answer]}] * len(answers)
    assert [one.total for one in rewards(rows, answers, name)] == want
    if name not in ("exact_match", "chrf"):
        assert [one.by_function for one in rewards(rows, answers)] == [{name: value} for value in want]


@pytest.mark.parametrize("name", ["tool_name", "tool_arguments"])
def test_a_tool_reward_prefers_no_call_where_none_is_expected(name, rewards):
    call = '<tool_call>{"name": "find", "arguments": {"id": 7}}</tool_call>'
    rows = [{"messages": [*ASKED, CALL]}, *[chat("late?", "no")] * 4]
    found = rewards(rows, [call, "yes", call, call[:20], ""], name)
    assert [one.total for one in found] == [1, 1, 0, 0, 0]


def test_trls_own_functions_work_unchanged_and_add_up(rewards):
    source = "from trl.rewards import *\nshort = get_soft_overlong_punishment(4, 2)\n"
    rows, answers = [{"prompt": ASKED}] * 2, ["<think>late</think>late", "late"]
    found = rewards(rows, answers, ":think_format_reward", ":short", source=source, weights=[2, 0.5])
    assert [(one.by_function, one.total) for one in found] == [
        ({"think_format_reward": 1, "short": -1}, 1.5),
        ({"think_format_reward": 0, "short": 0}, 0),
    ]


VERL_ROW = {"data_source": "sums", "prompt": ASKED, "reward_model": {"ground_truth": 7}, "extra_info": {"bonus": 2}}


@pytest.mark.parametrize(
    "source",
    [
        """def f(data_source, solution_str, ground_truth, extra_info=None):
    return (data_source == "sums" and int(solution_str[-1:] == str(ground_truth + 0))) * extra_info["bonus"]""",
        "def f(solution_str, ground_truth, method='strict'):\n    return 2 * solution_str.endswith(str(ground_truth))",
        "async def f(solution_str, **others):\n    return 2.0 * solution_str.endswith(str(others['ground_truth']))",
        """def f(data_sources, solution_strs, ground_truths, extra_infos):
    return [{"score": 2 * text.endswith(str(truth))} for text, truth in zip(solution_strs, ground_truths)]""",
    ],
)
def test_verls_functions_work_unchanged(source, rewards):
    assert [one.total for one in rewards([VERL_ROW] * 2, ["so 7", "so 8"], ":f", source=source)] == [2, 0]


def test_a_verl_function_gets_the_answer_of_any_file_and_its_other_results_are_logged(rewards):
    source = (
        "def f(solution_str, ground_truth):\n    return {'score': solution_str == ground_truth, 'pred': solution_str}"
    )
    (found,) = rewards([{"问题": "late?", "ground_truth": 7}], ["7"], ":f", source=source)
    assert (found.total, found.extra) == (1, {"pred": "7"})


SWIFT_PLUGIN = """
from swift.plugin import ORM, orms
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns
from swift.utils import get_logger

class Unused(MultiTurnScheduler):
    pass

multi_turns["unused"] = Unused

class Right(ORM):
    def __call__(self, completions, solution, messages, **kwargs):
        get_logger().debug("scoring")
        assert [chat[-1]["content"] for chat in messages] == completions
        return [float(text == wanted) for text, wanted in zip(completions, solution)]

class Short:
    def __init__(self):
        self.longest = 1

    async def __call__(self, texts, **kwargs):
        return [float(len(text) <= self.longest) for text in texts]

orms["external_right"] = Right
"""


@pytest.mark.parametrize("name", ["Right", "external_right", "Short"])
def test_ms_swifts_classes_work_unchanged_without_ms_swift(name, rewards):
    found = rewards([{"messages": ASKED, "solution": "7"}] * 2, ["7", "88"], f":{name}", source=SWIFT_PLUGIN)
    assert [one.by_function for one in found] == [{name: 1}, {name: 0}]
    assert not importlib.util.find_spec("swift")


def test_a_class_that_needs_ms_swift_itself_says_so(rewards):
    with pytest.raises(UserError, match="Unused needs ms-swift itself"):
        rewards([{"messages": ASKED}], ["7"], ":Unused", source=SWIFT_PLUGIN)


def test_a_run_of_the_first_data_version_resumes_with_no_expected_answer_from_a_label(tokenizer, tmp_path):
    samples = samples_of([{"prompt": ASKED, "label": "7"}], tokenizer, tmp_path, data_version=1)
    assert Prompt.of(samples[0]).expected is None


@pytest.mark.parametrize(
    ("row", "body", "want"),
    [
        ({"prompt": "late?"}, "len(c) + len(prompts[0])", 3 + 5),
        ({"prompt": ASKED}, "len(c)", 1),
        ({"prompt": "late?"}, "len(c[0]['content'])", 3),
        ({"question": "late?"}, "len(c.strip())", 3),
        ({"question": "late?", "answer": "abc"}, "c == k['answer'][0]", 1),
        (
            {"question": "late?", "answer": "7", "level": [2]},
            "int(k['answer'][0]) * int(k['expected'][0]) + k['level'][0][0]",
            51,
        ),
    ],
)
def test_a_function_gets_the_form_that_it_was_written_for_and_every_column(row, body, want, rewards):
    source = f"async def f(prompts, completions, **k):\n    return [{body} for c in completions]\n"
    assert rewards([row], ["abc"], ":f", source=source)[0].total == want


def test_a_function_that_changes_a_cell_changes_only_its_copy(tokenizer, tmp_path):
    samples = samples_of([{"prompt": "a", "numbers": [1, 2]}], tokenizer, tmp_path)
    function = reward_functions.RewardFunction("last", function=lambda numbers: [some.pop() for some in numbers])
    found = Rewards([function], [samples], tokenizer).score([Prompt.of(samples[0])] * 3, [[7]] * 3)
    assert [one.total for one in found] == [2, 2, 2]


def test_a_function_may_log_return_arrays_and_pass_over_a_row(rewards):
    source = """import numpy
def first(completions, tag, log_extra, log_metric):
    log_extra("tag", tag)
    log_metric("calls", 2)
    return [None if one is None else numpy.float32(1) for one in tag]
def second(completions):
    return numpy.ones(len(completions), bool)
"""
    found = rewards([{"prompt": "a"}, {"prompt": "b", "tag": "x"}], ["", ""], ":first", ":second", source=source)
    assert [(one.total, one.extra, one.metrics) for one in found] == [
        (1, {"tag": None}, {"calls": 2}),
        (2, {"tag": "x"}, {"calls": 2}),
    ]


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (
            "[1 / (c != 'bad') for c in completions]",
            r"raised ZeroDivisionError.*line 2 of .*rows.jsonl:2 with the answer 'bad'",
        ),
        ("[float('nan') if c == 'bad' else 1 for c in completions]", r"returned nan for the row .*rows.jsonl:2"),
        ("[1 for c in completions if c != 'bad']", r"returned 2 values for 3 answers, of the rows .*rows.jsonl:1"),
        ("['1' for c in completions]", r"(?s)In a trial.*returned '1'"),
        ("1.0", "returned 1.0 for 4 answers"),
        ("k['solution']", r"(?s)with the columns level:.*KeyError"),
    ],
)
def test_a_bad_function_is_named_with_its_row(body, said, rewards):
    with pytest.raises(UserError, match=said):
        source = f"def f(completions, **k):\n    return {body}\n"
        rewards([{"prompt": name, "level": 1} for name in "abc"], ["good", "bad", "good"], ":f", source=source)


@pytest.mark.parametrize(
    ("row", "named", "source", "said"),
    [
        ({"prompt": "a"}, ["nothing"], "", "There is no reward nothing"),
        ({"prompt": "a"}, [":g"], "def f(): pass", "has no function g.* where the file has f"),
        ({"prompt": "a"}, [":f"], "def f(:", "can't be imported: SyntaxError"),
        ({"prompt": "a"}, [":f"], "from common import mine", "give your own module another name"),
        ({"prompt": "a"}, ["stopped", "stopped"], "", "Two of --reward"),
        ({"prompt": "a"}, [], "", "only your own function"),
        ({"prompt": "a"}, ["exact_match"], "", "--columns response=NAME"),
        ({"prompt": "a", "answer": "b"}, ["final_number"], "", "no row's expected answer is of that kind"),
        ({"prompt": "a", "answer": "b"}, ["tool_name"], "", "no row's expected answer is of that kind"),
        ({"prompt": "a", "answer": "b"}, [], "", "not plainly labels, numbers, JSON or tool calls"),
        *(({"prompt": "a", "answer": text}, [], "", "not plainly") for text in ("2x + y = 0", "2\\sqrt{3}", "3 or 4")),
    ],
)
def test_rewards_that_cannot_score_are_refused(row, named, source, said, rewards):
    with pytest.raises(UserError, match=said):
        rewards([row], [""], *named, source=source)


def test_preview_and_convert_read_prompts_too(model_folder, tmp_path, capfd):
    rows = support.write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "late?", "level": 2}])
    support.run_script(ROOT / "tools/convert.py", rows, "--prompts")
    assert json.loads(capfd.readouterr().out)["reward_columns"] == {"prompt": "late?", "level": 2}
    support.run_script(
        ROOT / "tools/preview.py", rows, "--prompts", "--model", model_folder, "--save", tmp_path / "ready"
    )
    assert "The model writes its own answer" in capfd.readouterr().out
    with pytest.raises(UserError, match="prepare them again without --prompts"):
        support.prepare(tiny.tokenizer().from_pretrained(model_folder), tmp_path / "ready")
