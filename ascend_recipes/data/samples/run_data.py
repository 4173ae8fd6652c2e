"""The data of a run: prepared, split into training and held-out samples, and accounted for."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ascend_recipes.base import private
from ascend_recipes.base.console import UserError, count, say, some
from ascend_recipes.data import reading
from ascend_recipes.data.answer_sets import answer_set, examples, json_schema
from ascend_recipes.data.answer_sets.answer_set import ANY_JSON, AnswerSet
from ascend_recipes.data.files import sources
from ascend_recipes.data.kinds import encoded
from ascend_recipes.data.pictures import copies, in_messages, store
from ascend_recipes.data.read_options import DATA_VERSION, ReadOptions
from ascend_recipes.data.reading import Entry
from ascend_recipes.data.samples import label_doubts, labels, lengths, prepared, row_files, splitting
from ascend_recipes.data.samples.chat_format import ChatFormat
from ascend_recipes.data.samples.row_files import EarlierRun
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.data.schemas.answer_text import split_reasoning
from ascend_recipes.data.schemas.records import Record


@dataclass(frozen=True)
class Data:
    """A run's training samples, its held-out samples, and the rows that were skipped."""

    train: Samples
    heldout: Samples
    rejected: list[Entry]
    start: EarlierRun = field(default_factory=EarlierRun)
    version: int = DATA_VERSION

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that the training rows were prepared with: `system`, `tools`, `max_length` and the like."""
        own, of_the_heldout = (part.source.manifest["settings"] for part in (self.train, self.heldout))
        return own | {"max_length": max(own["max_length"], of_the_heldout["max_length"])}

    @property
    def longest(self) -> int:
        """The length in tokens of the longest sequence, training or held out."""
        return max(int(part.column("length").max()) for part in (self.train, self.heldout) if part)

    @cached_property
    def longest_prompt(self) -> int:
        """The most tokens before a sample's first target, training or held out."""
        return max(part.longest_prompt() for part in (self.train, self.heldout) if part)

    @cached_property
    def has_chats(self) -> bool:
        return bool(self.train.chats())

    @cached_property
    def labels(self) -> dict[str, int]:
        """How often each label was trained, by this run and by the one that it starts from."""
        return labels.inherited(self.start.labels, self._own_labels(), self.train.answers())

    def _own_labels(self) -> dict[str, int]:
        if own := self.train.labels():
            return own
        if not self.heldout or self.heldout.source is not self.train.source:
            return {}
        # With two or three rows for each label, it takes the held-out rows too to show that the answers repeat.
        of_all_rows = Samples(self.train.source, np.union1d(self.train.lines, self.heldout.lines)).labels()
        if not of_all_rows:
            return {}
        return dict(Counter(answer for answer in self.train.answers() if answer in of_all_rows).most_common())

    @cached_property
    def answer_set(self) -> AnswerSet:
        """What the trained model's answers are held to."""
        if not self.has_chats or self._first_rows["has_tools"]:
            return AnswerSet()
        if self.train.kind.model_answers and not self.start.answer_set:  # a reward may accept any wording
            return AnswerSet()
        heldout = list(self.heldout.answers())
        if not self.labels:
            return self._json_answers().fitted_to(heldout)
        counts = Counter(self.labels) + Counter(answer for answer in heldout if answer in self.labels)
        found = answer_set.of_labels(counts, self.train.exchanges).fitted_to(heldout)
        return found.spelt_as_in(islice(self.train.answers_as_written(), 20_000), self.start.answer_set)

    def _json_answers(self) -> AnswerSet:
        """Return the set of JSON answers. The rows of a run that continues another may show only part of it."""
        own, earlier = answer_set.of_json(self.train.exchanges), self.start.answer_set
        if own.schema and self.train.kind.has_pictures:  # a field that is read off a picture may hold anything
            own = AnswerSet(schema=json_schema.without_choices(own.schema))
        if not own.schema or earlier is None or earlier.labels:
            return own
        if earlier.schema and all(map(earlier.allows, self.train.answers())):
            return earlier
        return AnswerSet(schema=ANY_JSON)

    @property
    def has_exact_answers(self) -> bool:
        """Whether the answers are labels or JSON, which are right or wrong, held to a set or not."""
        return bool(self.labels or self.answer_set or self.answer_set.why_free)

    @property
    def has_reasoning(self) -> bool:
        return self._first_rows["has_reasoning"]

    def rules(self) -> dict[str, Any]:
        """Return what a checkpoint must record, so that a resumed run prepares its data in the same way."""
        return {} if self.version == 1 else {"data_version": self.version, "max_length": self.settings["max_length"]}

    def fingerprint(self) -> str:
        """Return a hash of the rows, their order, the split and the tokenizer. The files' names don't affect it."""
        manifest = self.train.source.manifest
        digest = hashlib.sha256(f"{manifest['tokenizer']} {manifest['settings']['max_length']}".encode())
        for part in (self.train, self.heldout):
            digest.update(part.column("key").tobytes() + b"/")
        return digest.hexdigest()

    def describe_training_rows(self) -> dict[str, Any]:
        """Return what the tools need to know of the training rows.

        That includes the 32 smallest row hashes, so that evaluation can detect rows that were trained on.
        """
        return {
            **shared_prompt(self.train.chats().records()),
            **self._first_rows,
            "lowest_keys": np.unique(self.train.column("key"))[:32].astype("<i8").tobytes().hex(),
            "labels": self.labels,
            "answer_set": self.answer_set.describe(),
            "longest_answer": self.train.longest_answer(),
            **(_about_pictures(self.train.records()) if self.train.kind.has_pictures else {}),
        }

    @cached_property
    def _first_rows(self) -> dict[str, bool]:
        """What the first thousand conversations among the training rows have."""
        records = [json.loads(record) for record in islice(self.train.chats().records(), 1000)]
        first = [(self.train.kind.to_imitate(record) or record).get("messages", []) for record in records]
        reasons = [any(split_reasoning(m)[0] for m in chat if m["role"] == "assistant") for chat in first if chat]
        has_calls = any("tool_calls" in message for chat in first for message in chat)
        return {
            "has_chats": any(first),
            "has_reasoning": any(reasons),
            "mostly_reasons": any(reasons) and 2 * sum(reasons) >= len(reasons),
            "has_tools": any("tools" in record for record in records) or has_calls,
        }

    def _examples(self) -> list[Record]:
        """Return some training rows. They are drawn by their hashes, since a file may be sorted by its labels."""
        rows = self.train.rows()
        drawn = Samples(rows.source, rows.lines[np.argsort(rows.column("key"))[:1000]])
        return examples.choose(filter(None, (rows.kind.to_imitate(json.loads(line)) for line in drawn.records())))

    def write_rows(self, folder: Path) -> None:
        """Write the held-out rows, the files of `row_files` and, if rows were skipped, `rejected.jsonl`."""
        records = self.heldout.records()
        if self.heldout.kind.has_pictures:
            records = copies.with_copies_in(folder, records, self.heldout.source.folder / store.FOLDER)
        with private.open_for_writing(folder / row_files.HELDOUT) as out:
            out.writelines(record + "\n" for record in records)
        row_files.write_origins(folder, self.heldout.source.entries(self.heldout.rows().lines))
        row_files.write_questions(folder, np.concatenate([self.train.questions(), self.start.questions]))
        if self.has_exact_answers:
            row_files.write_examples(folder, self._examples())
        (folder / "rejected.jsonl").unlink(missing_ok=True)
        if self.rejected:
            reading.write_rejected(folder / "rejected.jsonl", self.rejected)
            say(f"The skipped rows are listed in {folder / 'rejected.jsonl'}.")


def prepare(
    names: list[str],
    options: ReadOptions,
    chat_format: ChatFormat,
    eval_names: list[str] | None = None,
    eval_fraction: float | None = 0,
    start: str | None = None,
) -> Data:
    """Read and tokenise the data. The held-out rows are those of `eval_names`, or else that share of the others.

    They ask nothing that this run trains on, or that the run at `start` did. A share of None is the usual one.
    """
    earlier, version = EarlierRun.at(start), options.data_version
    if version == 1:
        options = replace(options, closes_reasoning=False)
    elif options.kind.model_answers:  # it reasons as it likes, unless it was tuned with thinking off
        options = replace(options, closes_reasoning=earlier.answers_without_reasoning)
    if version > 1 and not sources.prepared_folder(names):
        options = _ignoring(earlier.ignored_columns, options)
    samples, rejected = usable(names, options, chat_format)
    if eval_names:
        # Rows that bring no system prompt or tools get those of the training rows, wherever those came from.
        settings = samples.source.manifest["settings"]
        eval_options = replace(options, system=settings["system"], tools=settings["tools"])
        heldout, also_rejected = usable(eval_names, eval_options, chat_format, heldout=True)
        if version > 1:
            heldout = _without_trained_questions(heldout, np.concatenate([samples.questions(), earlier.questions]))
        data = Data(samples, heldout, rejected + also_rejected, earlier, version)
    elif version == 1:
        fraction = splitting.USUAL_FRACTION if eval_fraction is None else eval_fraction
        data = Data(*samples.hold_out_as_in_version_1(fraction, earlier.questions), rejected, earlier, version)
    else:
        data = Data(*samples.hold_out(eval_fraction, earlier.questions), rejected, earlier, version)
        _say_if_few_are_held_out(data, samples, eval_fraction)
        _warn_of_a_large_share(data, eval_fraction or splitting.USUAL_FRACTION)
    say(f"Training on {count(len(data.train.rows()), 'row')}; {len(data.heldout.rows()):,} held out.")
    if counts := samples.labels():
        say(f"The answers are {len(counts):,} labels.")
        for doubt in label_doubts.find(counts, samples, data.heldout):
            say(doubt)
    elif len(first_answers := list(islice(samples.answers(), 1000))) > 1 and len(set(first_answers)) == 1:
        _say_if_all_answers_are(first_answers[0], samples)
    if counts and (of_the_start := data.labels.keys() - counts.keys()):
        say(f"The run that this one starts from has {count(len(of_the_start), 'further label')}.")
    if sentence := data.answer_set.sentence():
        say(sentence)
    return data


def _say_if_all_answers_are(first: str, samples: Samples) -> None:
    if first and all(answer == first for answer in samples.answers()):
        say(
            f'Every answer is "{first[:60]}", so the model will learn to give it whatever it is asked. To teach a '
            "choice, add rows with the other answers."
        )


def _ignoring(ignored: str, options: ReadOptions) -> ReadOptions:
    """Return the options with the columns that an earlier run ignored, unless they name their own."""
    if not ignored or "ignore" in (options.columns or {}):
        return options
    say(f"Ignored, as in the earlier run: {ignored}. To ignore others instead, give --columns ignore=NAME.")
    return replace(options, columns={**(options.columns or {}), "ignore": ignored})


def _without_trained_questions(heldout: Samples, trained: np.ndarray) -> Samples:
    """Return the rows of --eval_data that are not trained on. If that leaves none, they all stay."""
    new = heldout.where(~heldout.begin_among(trained))
    if not new:
        say("Every question of --eval_data is trained on, so its scores show only what the model remembers.")
        return heldout
    if left_out := len(heldout.rows()) - len(new.rows()):
        say(f"Left out of --eval_data, since their questions are trained on: {count(left_out, 'row')}.")
    return new


def _say_if_few_are_held_out(data: Data, samples: Samples, fraction: float | None) -> None:
    held = len(data.heldout.rows())
    if fraction == 0 or (held and 2 * held >= splitting.rows_to_hold_out(len(samples.rows()), fraction)):
        return
    how_many = f"Only {count(held, 'row')} can be held out" if held else "No row is held out"
    if samples.begin_among(data.start.questions).any():
        say(f"{how_many}, since the earlier run trained on the other questions. Give new ones as --eval_data.")
    else:
        cause = "there are too few different questions" if data.has_chats else "there is too little text"
        cause += ", or too many rows have a picture in common" if samples.kind.has_pictures else ""
        say(f"{how_many}, because {cause}.")


def _warn_of_a_large_share(data: Data, wanted: float) -> None:
    """Say so if few rows, such as the passages of a short handbook, hold out much more than was asked."""
    held = len(data.heldout.rows())
    was_rounded_up = wanted * (held + len(data.train.rows())) < held < 10
    heldout = data.heldout.tokens().sum() if was_rounded_up else 0
    share = heldout / (heldout + data.train.tokens().sum()) if heldout else 0
    if share > max(0.1, 2 * wanted):
        say(
            f"There are so few rows that {share:.0%} of the data is held out, and that part is never taught. To train "
            "on all of it, pass --eval_fraction 0."
        )


def usable(
    names: list[str], options: ReadOptions, chat_format: ChatFormat, heldout: bool = False
) -> tuple[Samples, list[Entry]]:
    """Return every sample and every rejected row. Print what became of the rows, and refuse data unfit to train."""
    source = prepared.load(names, options, chat_format, heldout)
    samples = Samples(source, np.flatnonzero(source.is_usable))
    rejected = list(source.entries(np.flatnonzero(~source.is_usable)))
    rows = int(source.starts_row.sum())
    # A row with nothing to learn is sound, so it does not count toward --max_bad_fraction.
    sound = (encoded.PROMPT_TOO_LONG, encoded.ANSWER_TOO_LONG, encoded.ALL_MASKED)
    bad = [entry for entry in rejected if entry.reason not in sound]
    reading.require_usable(bad, rows, options.max_bad_fraction, source.manifest["notices"])
    for notice in source.manifest["notices"]:
        say(notice)
    # A prepared folder's length was settled when it was made.
    advice = lengths.advice(source, None if sources.prepared_folder(names) else options.longest_allowed)
    if not samples:
        remedy = advice or 'Remove `"weight": 0` from the answers that should be learnt.'
        raise UserError(f"There is no token to train on:\n{reading.describe(rejected)}\n{remedy}")

    keys = samples.rows().column("key")
    duplicates = len(keys) - len(np.unique(keys))
    say(f"Read {count(rows, 'row')} from {some(names)}: {len(keys):,} usable, {count(duplicates, 'duplicate')}.")
    if description := samples.kind.describe(samples.stored()):
        say(f"{description}; different prompts: {len(np.unique(samples.split_keys())):,}.")
    reading.say_changes(source.notes(), rejected)
    if advice:
        say(advice)
    return samples, rejected


def _about_pictures(records: Iterable[str]) -> dict[str, Any]:
    """Return the `most_pictures` of a row, and the `picture_question` that all ask, which is None if they differ."""
    most, questions = 0, set[str]()
    for messages in (json.loads(record).get("messages", []) for record in records):
        most = max(most, len(in_messages.pictures_in(messages)))
        if first := next((message for message in messages if "pictures" in message), None):
            asked = first["content"]
            if len(first["pictures"]) == 1 and (at := first["pictures"][0]["at"]):
                asked = f"{asked[:at]}<image>{asked[at:]}"
            questions |= {asked} if len(questions) < 2 else set()
    return {"most_pictures": most, "picture_question": questions.pop() if len(questions) == 1 else None}


def shared_prompt(records: Iterable[str | bytes]) -> dict[str, Any]:
    """Return the `system` prompt and the `tools` that all these conversations share, each None if they share none."""
    shared: dict[str, Any] = {}
    for record in map(json.loads, records):
        if "messages" not in record:
            continue
        first = record["messages"][0]
        own = {"system": first["content"] if first["role"] == "system" else None, "tools": record.get("tools")}
        shared = {name: value if shared.get(name, value) == value else None for name, value in own.items()}
        if not any(shared.values()):
            break
    return shared or {"system": None, "tools": None}
