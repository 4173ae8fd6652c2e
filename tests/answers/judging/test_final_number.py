"""The score and reward `final_number`: which number is an answer's result, and when two are equal."""

import json
import random
import subprocess
import sys
import time
from decimal import Decimal

import pytest

from ascend_recipes.answers.generation.answers import Answer
from ascend_recipes.answers.judging import final_number
from ascend_recipes.answers.judging.reward_functions import score
from tests.helpers.support import ROOT

GSM8K = ROOT.parent / "shared/data/gsm8k_train_1000.jsonl"

# Each expected answer, with answers that are right and answers that are wrong.
CASES = [
    ("She makes 9 * 2.\n#### 18", ["So it is $18.00 a day", "eighteen", "十八个", "9 x 2 = 18"], ["18, or rather 19"]),
    ("#### 1,200", ["1200", "1 200", "一千二", "壹仟贰佰元", "1.2e3"], ["200", "1，200", ""]),
    ("答案是１２元。", ["一共 12 个", "3×4=12(个)"], ["2"]),
    ("#### 200", ["依次是100，200"], ["100 or 200", "100~200", "100 + 200"]),
    ("**50%**", ["50", "0.5", "1/2", "百分之五十", r"\boxed{50\%}", "50 percent"], ["5%", "0.5%", "50‰"]),
    ("0.5", ["50%", ".5", "½", "one half", "零点五"], ["5", "0.5%"]),
    # Marks
    ("42", ["答案是 42（保留 2 位小数）", "It is 42 (to 2 places).", "<answer>42</answer> in 2 steps"], []),
    ("18", [r"\boxed{18}，即 3 天的总数", r"\boxed{18} dollars in those 3 days."], [r"\boxed{19}, not 18"]),
    ("18", ["#### 18\nThat took 3 steps", "The answer is **18** in 3 days. This answer is right."], []),
    ("18", [r"\boxed{17}? No: \boxed{x = 18}", r"Put it in \boxed{}: 18", r"\boxed{18 \text{ cm}^2}"], []),
    ("18", ["#### 1. Add\n9 + 9 = 18", "#### Step 2\nSo 18.", "The answer is 9 + 9 = 18. It took 2 steps."], []),
    ("18", ["Answer: 3 + 6 = 9. Then 9 * 2 = 18.", "20-2=18\n答：3天后还剩18个。\n验算：18+2=20"], []),
    ("18", ["Answer: 9 are red, so 9 * 2 = 18", "答案：3天一共看了3×6=18页", "答案是一共18个", "18 for the two"], []),
    ("18", [], [r"\boxed{18, 19}", "The answer is 18 or 19", r"\boxed{x=17 \text{ or } x=18}", "答案是19，不是18"]),
    (
        "18",
        ["Answer: 18, because 18 / 3 = 6", "答案：18，因为18÷3=6"],
        ["It is not 18.", "Answer: 6, since 6*3=18"],
    ),
    ("商7余2", ["7……2", "23÷3=7余2", "7 remainder 2"], ["商5余2", "5……2", "2", "7"]),
    ("$2M", ["2,000,000", "$2000k", "200万"], ["$2"]),
    # Units
    (
        "12",
        ["面积是 12 m²", "12 m2", "12㎡", "12 cm^{3}", r"12^\circ", "12千克", "12个百分点", "12 kg of CO₂"],
        ["12²"],
    ),
    ("24", ["24 m².", "$24/day", "RMB24"], ["A24"]),
    ("还剩18个。", ["还剩18个。", "18"], ["还剩8个。"]),
    *((f"60{unit}", ["60"], ["6"]) for unit in (" km/h", " miles per hour", "平方厘米", "千米/小时", " m²", " (eggs)")),
    # Factors and groups of digits
    ("15000", ["1.5万", "合计1.5万元。", "一万五", "1万5千", "15 thousand", r"1.5 \times 10^{4}", "1.5×10⁴"], ["1.5"]),
    ("1.2亿", ["1亿2000万", "120 million", "一点二亿"], ["1.2万"]),
    ("30000", ["3万一年"], ["三万一"]),
    ("5", ["five", "答案是五，共3步", "+5", "3天-2天=5天"], ["5万", ".5", "-$5", "The balance is -$5.", "负五", "5x"]),
    ("1000", [r"\boxed{1{,}000}", r"1,\!000", r"1\,000", "a thousand", "10^3"], []),
    ("9500", [r"\boxed{9{,}500}"], []),
    ("500", [], [r"\boxed{9{,}500}"]),
    ("1", ["One.", "还剩一个。"], ["我不一定知道", "No one knows"]),
    # Signs
    ("It is -3.", ["5 - 8 = −3", "x = - 3", "零下3度", "negative three", "$-3"], ["3", "- 3 eggs", "5-3"]),
    ("#### 3", ["- 3 eggs"], ["it is -3", "pages 2-3", r"\sqrt{3}", r"\boxed{3\pi}", r"\frac{x}{3}", "x > 3", "x^3"]),
    # Fractions
    ("1/2", ["2/4", r"\dfrac12", "二分之一"], ["3/2", "1/0"]),
    ("3/4", ["75%", "three quarters"], ["1/4", "4", "3"]),
    ("1/4", [], ["3/4"]),
    (r"\frac{1}{2}", [r"$\frac{-1}{-2}$"], [r"\frac{3}{2}", r"-\frac{1}{2}"]),
    (r"\frac{1}{4}", [], [r"\frac{3}{4}"]),
    ("2", [], ["It is 1/2.", "两个半小时", r"\boxed{2\sqrt{3}}"]),
    ("2.5", ["2 1/2", "2½", r"2\frac{1}{2}", "二又二分之一", "two and a half", "两个半小时"], ["1/2"]),
    # Times, ratios, dates and amounts in several units
    ("10:30", ["10:30:00", "10点30分", "十点半", "10:30 a.m."], ["9:30", "30", "1/3"]),
    ("3:30 p.m.", ["15:30", "下午3点半", "3:30"], ["3:30 am"]),
    ("15:00", ["3 PM", "下午三点"], ["3 am", "0"]),
    ("3:4", ["3：4"], ["1:4"]),
    ("2024-03-05", ["2024年3月5日", "2024/3/5", "March 5th, 2024", "5 March 2024"], ["2024-04-05", "5"]),
    ("2小时30分钟", ["2 hours and 30 minutes"], ["3小时30分钟", "30"]),
]


def reward(answer, expected):
    return score("final_number", Answer(answer), Answer(expected))


@pytest.mark.parametrize(("expected", "right", "wrong"), CASES)
def test_numbers_are_compared_as_values(expected, right, wrong):
    wanted = dict.fromkeys([expected, *right], 1) | dict.fromkeys(wrong, 0)
    assert {answer: reward(answer, expected) for answer in wanted} == wanted


@pytest.mark.parametrize("text", ["First 3 + 4 = 7, then we", r"\boxed{7}. But wait"])
def test_a_cut_answer_gets_nothing(text):
    assert score("final_number", Answer(text, stopped=False), Answer("7")) == 0


def test_it_does_not_apply_where_one_number_is_not_the_whole_result():
    prose = ["It takes 3 days to arrive.", "Use model A100", "I want one.", "一般", "十分感谢", "3-5天", "400-1234"]
    maths = ["2x+y+1=0", r"\boxed{x + y = 1}", r"(-\infty,2]", "(1, 2)", "3<m<4", "x=1或x=2", r"\boxed{2\sqrt{3}}"]
    assert [text for text in prose + maths if reward(text, text) is not None] == []


def in_chinese(number):
    for factor, name in ((10**8, "亿"), (10**4, "万"), (1000, "千"), (100, "百"), (10, "十")):
        if number >= factor:
            times, rest = divmod(number, factor)
            gap = "零" if 0 < rest < factor // 10 else ""
            return in_chinese(times) + name + gap + (in_chinese(rest) if rest else "")
    return "零一二三四五六七八九"[number]


def in_english(number):
    for factor, name in ((10**9, "billion"), (10**6, "million"), (1000, "thousand"), (100, "hundred")):
        if number >= factor:
            times, rest = divmod(number, factor)
            return f"{in_english(times)} {name}" + (f" {in_english(rest)}" if rest else "")
    small = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
    words = [*small.split(), "seventeen", "eighteen", "nineteen"]
    if number < 20:
        return words[number]
    tens = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"][number // 10 - 2]
    return f"{tens}-{words[number % 10]}" if number % 10 else tens


def written(value, rng):
    """One of the ways to write a decimal, in one of the ways to give a result."""
    size, (over, under) = abs(value), abs(value).as_integer_ratio()
    ways = [f"{size:f}", f"{size:,f}", f"{size:.4f}", f"${size:,f}", f"{size:,f}".replace(",", "{,}"), f"{size:e}"]
    ways += [f"{size.scaleb(-4):f}万", f"{size.scaleb(-8):f}亿", f"{size.scaleb(-6):f} million", f"{size * 100:f}%"]
    ways += [f"{3 * over}/{3 * under}", rf"\frac{{{over}}}{{{under}}}", rf"{size.scaleb(-2):f} \times 10^{{2}}"]
    ways += ["".join(chr(ord(one) + 0xFEE0) for one in f"{size:f}"), f"{in_chinese(under)}分之{in_chinese(over)}"]
    ways += [in_chinese(over), in_english(over)] if under == 1 else []
    number = (rng.choice("-−") if value < 0 else "") + rng.choice(ways)
    frames = ["N", "So it is N.", "一共是N元。", "**N** m²", "#### N", "答案是N，共3步", r"\boxed{N} in 3 days"]
    return rng.choice([*frames, "After 2 steps, the answer is N. That was 1 way."]).replace("N", number)


def test_every_way_to_write_a_value_equals_every_other_and_no_other_value():
    rng = random.Random(0)
    for _ in range(1000):
        value = Decimal(rng.choice([1, -1]) * rng.randint(2, 10 ** rng.randint(1, 9))).scaleb(-rng.choice([0, 0, 1, 2]))
        other = rng.choice([-value, value * 10, value * 10_000, value + 1, value + 1000])
        expected, right, wrong = (written(one, rng) for one in (value, value, other))
        assert (reward(right, expected), reward(wrong, expected)) == (1, 0), (expected, right, wrong)


def test_any_text_is_read_without_an_error():
    parts = [
        *"0159.,:/-^{}()% \n一两十百万亿点半又负e²½",
        "分之",
        r"\frac",
        r"\boxed{",
        "one ",
        "hundred ",
        "and ",
        "下午",
    ]
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(parts, k=rng.randint(1, 8)))
        number = final_number.expected_in(text)
        assert number is None or number.equals(final_number.given_in(text)), text


@pytest.mark.parametrize(
    "part",
    ["9", "1,000", "1.", " ", "\n", "一", "万", "9^", "(", "1月", "one hundred ", r"\boxed{", "answer is ", "*a"],
)
def test_long_repetitive_text_takes_linear_time(part):
    start, text = time.process_time(), part * (50_000 // len(part))
    assert final_number.given_in(rf"{text}. So \boxed{{7}}").value == 7
    assert final_number.expected_in(f"{text}. So it is 7 + 1") is None
    assert time.process_time() - start < 3  # a quadratic reading takes minutes


def test_the_checks_on_pairs_read_numbers_without_torch():
    code = "import sys, _pairing.numbers; assert not {'torch', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], env={"PYTHONPATH": f"{ROOT}:{ROOT / 'tools'}"}, check=True)


@pytest.mark.skipif(not GSM8K.exists(), reason="needs the shared data sets")
def test_gsm8ks_solutions_give_their_results():
    for line in GSM8K.read_text().splitlines():
        solution = json.loads(line)["answer"]
        assert final_number.expected_in(solution).value == int(solution.split("####")[1].replace(",", ""))
