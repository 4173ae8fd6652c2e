"""Which column of a row plays which part."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from ascend_recipes.base.commands import quoted
from ascend_recipes.base.parser import Remembered
from ascend_recipes.data.files.rows import BadRow

# Of two names in one group, neither is the likelier; a later group counts only when the earlier ones are absent.
_USUAL_NAMES = {
    "messages": ["messages conversations conversation", "dialog dialogue chat contextmessages 对话"],
    "prompt": [
        "instruction question prompt query problem 指令 问题 提问 问",
        "instructions questions q user human 用户 客户 用户问题 客户问题 标准问 标准问题 问句",
    ],
    "input": ["input inputs 输入", "context 上下文 背景"],
    "response": [
        "output answer response completion reply 输出 答案 回答 回复 答",
        "outputs answers a assistant solution target targets 助手 客服 答复 客服回复 客服回答 标准答案 标准回答",
    ],
    "reasoning": ["reasoningcontent reasoning thinking 思考 思考过程 推理过程"],
    "system": ["system systemprompt systemmessage metainstruction 系统提示 系统提示词"],
    "history": ["history 历史 历史对话"],
    "tools": ["tools functions 工具"],
    "text": ["text 文本", "content document 正文 内容"],
    "chosen": [
        "chosen chosenresponse responsechosen chosenmessages 好回答 好的回答",
        "preferredoutput preferredcompletion responsej",
    ],
    "rejected": [
        "rejected rejectedresponse responserejected rejectedmessages reject 差回答 差的回答",
        "nonpreferredoutput nonpreferredcompletion responsek",
    ],
    "candidates": ["responses generations completions candidates 候选回答"],
}
_RULES = ("rating", "nothing", "ignore")  # the parts of `--columns` that choose no column to read
PARTS = (*_USUAL_NAMES, "winner", *_RULES)
JOINABLE = ("prompt", "input", "response", "chosen", "candidates", "ignore")  # which several columns can make up
HOW_TO_NAME = "name them with --columns prompt=NAME,response=NAME, or --columns text=NAME"

_PREFERENCE = ("chosen", "rejected", "candidates", "winner")
_CONVERSATION = ("messages", "system", "tools", *_PREFERENCE)
_QUESTION_AND_ANSWER = ("prompt", "input", "response", "reasoning", "system", "history", "tools", *_PREFERENCE)
_OF_THE_ANSWER = ("response", "reasoning", *_PREFERENCE, "rating", "nothing")
_CANDIDATE = re.compile(r"(response|answer|output|completion|reply|model|assistant|回答|回复|答案|模型)?([0-2ab])")
# The columns that say which of two answers is the better one, the likeliest first.
_WINNERS = """betterresponseid betterresponse betteranswer better winner overallresponse
    更好的回答 哪个更好 更好 胜出 胜者"""
_SPEAKER = {"role", "from", "speaker", "角色"}
_PEOPLE = {"user", "human", "assistant", "用户", "客户", "助手", "客服"}
_SAID = {
    "prompt": "(content|text|message|body|内容|留言|咨询|描述)$",
    "response": "(resolution|方案|处理结果|处理意见)$",
}
_SUMMARY = {"summary", "摘要"}
ROW_NUMBER = re.compile(r"id|uid|uuid|idx|index|no\.?|#|序号|编号|unnamed\d*")


@dataclass(frozen=True)
class ColumnChoice:
    """The columns that `--columns` gives one part: `A`, `A+B`, `json(A)` or `first(A)`."""

    columns: tuple[str, ...]
    function: str = ""
    is_unopened: bool = False  # whether `A.key` has found only the column A, as in a table's header


class Columns:
    """Finds columns by their usual names, or by those given with `--columns`, whatever their case and spacing."""

    needs_answer = True
    asks_each_line = False  # whether a file of plain text is a list of questions, and no document
    keeps_every_row = False  # whether titles, blank rows and totals are read too, to be written back
    # For the message about columns that are not known.
    usual_header, how_to_name, may_be_guessed = "question,answer", HOW_TO_NAME, True

    def __init__(self, named: dict[str, str] | None = None) -> None:
        self.named = named or {}
        self.seen: set[str] = set()  # the named parts that some row had
        self.ignored = {normalise(name) for name in self.named.get("ignore", "").split("+") if name}
        self.paths = _paths_in(self.named)  # which may reach into an object
        self._known: dict[tuple[str, ...], dict[str, ColumnChoice]] = {}

    def choices(self, names: Iterable[str]) -> dict[str, ColumnChoice]:
        """Map each part of the matching schema to its columns. The result is empty if the names fit no schema."""
        key = tuple(names)
        if key not in self._known:
            self._known[key] = self._match(key)
        return self._known[key]

    def parts(self, names: Iterable[str]) -> dict[str, str]:
        """Map each part of the matching schema to its column, or to the first of its columns."""
        return {part: choice.columns[0] for part, choice in self.choices(names).items()}

    def recognises(self, names: Iterable[str]) -> bool:
        """Whether these column names fit a schema."""
        try:
            return bool(self.choices(names))
        except BadRow:  # two columns compete for one part, which `parts` will report
            return True

    def is_part(self, name: str) -> bool:
        """Whether this is one of the usual names of any part."""
        return any(normalise(name) in " ".join(groups).split() for groups in _USUAL_NAMES.values())

    def absent(self) -> list[str]:
        """Return what `--columns` names and no row has had, once some row or header was seen."""
        if isinstance(self.named, Remembered) or not self._known:
            return []
        return [text for part, text in self.named.items() if part not in (*self.seen, *_RULES)]

    def flag_with(self, **more: str) -> str:
        """Return the `--columns` that was given, with these parts added, ready to paste into a shell."""
        if "ignore" in more and "ignore" in self.named:
            more["ignore"] = f"{self.named['ignore']}+{more['ignore']}"
        named = {part: text for part, text in {**self.named, **more}.items() if text}
        if re.split("[>=!]=", named.get("rating", ""))[0] in named.get("ignore", "no column").split("+"):
            del named["rating"]
        return flag(named)

    def _match(self, names: tuple[str, ...]) -> dict[str, ColumnChoice]:
        named, found = self._candidates(names)
        present = found.keys() | named.keys()

        # Beside a question, an answer or a speaker, `text` is more likely part of a dialogue than a document.
        in_dialogue = present & {"prompt", "input", "response", "reasoning"} or _SPEAKER & set(map(normalise, names))
        # With no rejected answer beside it, a column called `chosen` may only say which of several it is.
        is_pair = present >= {"chosen", "rejected"}
        has_chosen = "chosen" in named or any(normalise(name) != "chosen" for name in found.get("chosen", ()))
        has_question, has_answer = present & {"prompt", "input"}, present & {"response", "candidates"} or has_chosen
        schemas = [
            (*_CONVERSATION, *named.keys() & {"reasoning"}) if "messages" in present else (),
            _QUESTION_AND_ANSWER if (has_question and has_answer) or is_pair else (),
            ("text",) if "text" in named or ("text" in present and not in_dialogue) else (),
        ]
        schema = max(filter(None, schemas), key=lambda parts: len(named.keys() & parts), default=())
        return {part: named.get(part) or _only(part, found[part]) for part in schema if part in present}

    def _match_a_question(self, names: tuple[str, ...], leaving_out: tuple[str, ...]) -> dict[str, ColumnChoice]:
        """Match a schema that needs only a question. A text is taken for one."""
        named, found = self._candidates(names)
        present = found.keys() | named.keys()
        is_pair = present.difference(leaving_out) >= {"chosen", "rejected"}  # whose conversations hold the question
        schemas = [
            (*_CONVERSATION, "response") if "messages" in present else (),
            _QUESTION_AND_ANSWER if present & {"prompt", "input"} or is_pair else (),
            ("text", "system", "response") if "text" in present else (),
        ]
        schema = max(filter(None, schemas), key=lambda parts: len(named.keys() & parts), default=())
        parts = [part for part in schema if part in present and part not in leaving_out]
        return {part: named.get(part) or _only(part, found[part]) for part in parts}

    def _candidates(self, names: tuple[str, ...]) -> tuple[dict[str, ColumnChoice], dict[str, list[str]]]:
        """Return the parts that `--columns` names, and the columns whose usual names fit each of the others."""
        named = self._named_among(names)
        taken = {column for choice in named.values() for column in choice.columns}
        free = [name for name in names if name not in taken and normalise(name) not in self.ignored]
        found = _by_usual_names(free, named)
        if named.keys() & {"candidates", "winner"}:  # which take the answer's place
            found = {part: columns for part, columns in found.items() if part not in _OF_THE_ANSWER}
        elif (found.keys() | named.keys()) & {"response", "chosen", "rejected"}:
            return named, {part: columns for part, columns in found.items() if part != "candidates"}
        if "messages" in found:  # a conversation has its own answer, unless `--columns` says otherwise
            found.pop("candidates", None)
        return _with_a_winner(named, free), found

    def _named_among(self, names: tuple[str, ...]) -> dict[str, ColumnChoice]:
        wanted = {part: text for part, text in self.named.items() if part not in _RULES}
        named = {part: choice for part, text in wanted.items() if (choice := _choose(part, text, names))}
        if isinstance(self.named, Remembered) and len(named) < len(wanted):
            return {}
        # A header can't tell whether a column's objects have the key. The rows will.
        self.seen |= {part for part, choice in named.items() if not choice.is_unopened}
        return named


class QuestionColumns(Columns):
    """Finds the columns of rows that are yet to be answered. Any answer that they have plays no part."""

    needs_answer, asks_each_line = False, True

    def __init__(self, named: dict[str, str] | None = None) -> None:
        asked = {part: text for part, text in (named or {}).items() if part not in _OF_THE_ANSWER}
        super().__init__(Remembered(asked) if isinstance(named, Remembered) else asked)

    def _match(self, names: tuple[str, ...]) -> dict[str, ColumnChoice]:
        return self._match_a_question(names, leaving_out=_OF_THE_ANSWER)


class PredictionColumns(QuestionColumns):
    """Finds the columns of a file that is written back whole, with an answer beside each question."""

    keeps_every_row = True


def _choose(part: str, text: str, names: tuple[str, ...]) -> ColumnChoice | None:
    """Return the columns that a value of `--columns` means, or None unless all of them are among `names`."""
    readings = [("", [text])]  # first as it stands, since a column's own name may hold a plus or brackets
    if called := re.fullmatch(r"(json|first)[(（](.+)[)）]", text):
        readings.append((called[1], [called[2]]))
    if part in JOINABLE:
        readings.append(("", re.split("[+＋]", text)))
        readings.append(("", re.split("[+＋]", re.sub(r"json[(（](.+?)[)）]", r"\1", text))))  # JSON is what A+B makes
    for function, wanted in readings:
        matches = [[name for name in names if normalise(name) == normalise(one)] for one in wanted]
        if all(matches):
            return ColumnChoice(tuple(_only(part, match).columns[0] for match in matches), function)
    holders = [_holder_of(wanted, names) for wanted in _names_in(text)]
    return ColumnChoice(tuple(dict.fromkeys(holders)), is_unopened=True) if "." in text and all(holders) else None


def _names_in(text: str) -> list[str]:
    """Return the columns in a value of `--columns`, without the function or the rule around them."""
    names = re.split("[+＋]", re.split("[>＞=!]=", text)[0])
    return [re.sub(r"^(?:json|first)[(（](.+)[)）]$", r"\1", name) for name in names]


def _paths_in(named: dict[str, str]) -> set[str]:
    texts = (text for part, text in named.items() if part != "nothing")
    return {normalise(name) for text in texts for name in _names_in(text) if "." in name}


def _holder_of(path: str, names: tuple[str, ...]) -> str:
    """Return the column that `path` names or reaches into, or nothing."""
    return next((name for name in names if f"{normalise(path)}.".startswith(f"{normalise(name)}.")), "")


def candidate_label(name: str) -> str:
    """Return the number or letter of a name such as `response_1` or `model_a`, or else nothing."""
    found = _CANDIDATE.fullmatch(normalise(name).rpartition(".")[2])
    return found[2] if found else ""


def numbered_answers(names: Iterable[str]) -> list[str]:
    """Return the columns such as `response_0` and `response_1`, in the order of their labels."""
    answers = [name for name in names if candidate_label(name) and not re.match("model|模型|.$", normalise(name))]
    return sorted(answers, key=candidate_label)


def _with_a_winner(named: dict[str, ColumnChoice], free: list[str]) -> dict[str, ColumnChoice]:
    """Return the named parts, and with them two numbered answers and the column that chooses, if all are there."""
    answers = named.get("candidates") or ColumnChoice(tuple(numbered_answers(free)))
    winners = [ColumnChoice((name,)) for usual in _WINNERS.split() for name in free if normalise(name) == usual]
    winner = named.get("winner") or next(iter(winners), None)
    if winner and len(answers.columns) == 2:
        return named | {"candidates": answers, "winner": winner}
    return {part: choice for part, choice in named.items() if part != "winner"}


def _by_usual_names(names: list[str], named: dict[str, ColumnChoice]) -> dict[str, list[str]]:
    """Return the columns that could play each part which `--columns` has left open."""
    found: dict[str, list[str]] = {}
    if "b" in map(normalise, names):  # then A is an option of a multiple-choice question, and not its answer
        names = [name for name in names if normalise(name) != "a"]
    for part, groups in _USUAL_NAMES.items():
        for group in groups if part not in named else ():
            if matches := [name for name in names if normalise(name) in group.split()]:
                found[part] = matches
                break
    _add_rivals_of_people(found, names)
    present = found.keys() | named.keys()
    # ERNIE's names. `src` alone is as likely to tell where a row came from.
    if {"src", "tgt"} <= set(names) and not present & {"messages", "prompt", "input"}:
        return {"prompt": ["src"], "response": ["tgt"]} | found
    if "text" in found and "messages" not in present:
        has_question, has_answer = present & {"prompt", "input"}, present & {"response", "chosen"}
        summaries = [name for name in names if normalise(name) in _SUMMARY]
        is_a_pair = sum(not ROW_NUMBER.fullmatch(normalise(name)) for name in names) == 2
        if has_answer and not has_question and is_a_pair and not _names_a_person(found.get("response", [])):
            found["prompt"] = found.pop("text")
        elif has_question and not has_answer and "reasoning" in present:  # as a reasoning model's server names them
            found["response"] = found.pop("text")
        elif summaries and present == {"text"} and is_a_pair:  # ChatGLM's; among more columns, it may describe a page
            found = {"prompt": found["text"], "response": summaries}
    return found


def _names_a_person(columns: list[str]) -> bool:
    return any(normalise(name) in _PEOPLE for name in columns)


def _add_rivals_of_people(found: dict[str, list[str]], names: list[str]) -> None:
    """Let a column such as 留言 compete with one such as 客户, which may hold who spoke and not what was said."""
    people = [part for part in _SAID if _names_a_person(found.get(part, []))]
    for part in people if len(people) == 1 else ():  # `user` beside `assistant` is a pair of texts
        taken = [name for other in ("prompt", "input", "response") for name in found.get(other, [])]
        found[part] += [name for name in names if name not in taken and re.search(_SAID[part], normalise(name))][:1]


def _only(part: str, candidates: list[str]) -> ColumnChoice:
    if len(candidates) > 1:
        alike = normalise(candidates[0]) == normalise(candidates[1])
        remedy = "rename one" if alike else f"choose with {flag({part: candidates[0]})}"
        raise BadRow(f"{' or '.join(candidates)} could be the {part}; {remedy}")
    return ColumnChoice((candidates[0],))


def flag(named: dict[str, str]) -> str:
    """Return `--columns` with these parts, ready to paste into a shell."""
    text = ",".join(f"{part}={name}" for part, name in named.items())
    return f"--columns {quoted(text)}"


@functools.lru_cache(maxsize=4096)
def normalise(name: str) -> str:
    """Return a column's name without its case, spacing and decoration."""
    return re.sub(r"[\s_\-:：*\ufeff\u200b]", "", name).casefold()
