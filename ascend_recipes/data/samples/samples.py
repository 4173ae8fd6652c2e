"""Samples as a run reads them from a prepared folder, and their split into training and held-out ones."""

import json
from array import array
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ascend_recipes.data.batches.packing import IGNORE, Sample, Sequence
from ascend_recipes.data.kinds.row_kind import RowKind, Stored
from ascend_recipes.data.pictures.tokens import with_pictures
from ascend_recipes.data.samples import labels, splitting
from ascend_recipes.data.samples.prepared import Prepared


class Samples:
    """Some of the samples of a prepared folder, read from disk one at a time."""

    def __init__(self, source: Prepared, lines: np.ndarray) -> None:
        self.source, self.lines = source, lines

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Sample:
        line = self.source.table.line(int(self.lines[index]), ["input_ids", "trained", *self.kind.stored_fields])
        sample = [_sequence(ids, edges) for ids, edges in zip(line["input_ids"], line["trained"], strict=True)]
        if self.kind.stored_fields:
            for number, sequence in enumerate(sample):
                stored = {name: line[name][number] for name in self.kind.stored_fields}
                sample[number] = replace(sequence, extras=self.kind.extras(stored))
        if picture_format := self.source.picture_format:
            record = self.source.table.line(int(self.lines[index]), ["record"])["record"]
            pictures = self.source.pictures_of(json.loads(record or "{}"))  # a long text's later parts have none
            placeholder = picture_format.placeholder
            sample = [replace(one, input_ids=with_pictures(one.input_ids, placeholder, pictures)) for one in sample]
        if self.kind.model_answers:  # whatever judges those answers reads the row
            entry = next(self.source.entries(self.lines[[index]]))
            sample = [replace(sequence, extras={**sequence.extras, "entry": entry}) for sequence in sample]
        return sample

    def __iter__(self) -> Iterator[Sample]:
        return (self[index] for index in range(len(self)))

    @property
    def kind(self) -> RowKind:
        return self.source.kind

    def stored(self) -> Stored:
        """Return these samples' values of the fields that their kind stores."""
        return {name: list(self.source.table.values(self.lines, name)) for name in self.kind.stored_fields}

    def split_keys(self) -> np.ndarray:
        """Return a hash for each sample. Those that share one are no independent cases, and are held out together."""
        return self.source.questions.groups[self._row_numbers]

    def are_among(self, trained: np.ndarray) -> np.ndarray:
        """Return whether each sample's question is one of `trained`, which is as `questions` gives it."""
        return self.source.questions.are_among(trained)[self._row_numbers]

    def begin_among(self, trained: np.ndarray) -> np.ndarray:
        """Return whether each sample's question is one of `trained`, or goes on from one. A shared greeting is none."""
        return self.are_among(trained) | np.isin(self.split_keys(), trained)

    def questions(self) -> np.ndarray:
        """Return the hashes of all that these samples ask."""
        return self.source.questions.to_remember(self._row_numbers)

    @property
    def _row_numbers(self) -> np.ndarray:
        return self.source.row_of_line[self.lines]

    def column(self, name: str) -> np.ndarray:
        """Return these samples' values in one column of the prepared table."""
        return self.source.table.column(name)[self.lines]

    def tokens(self) -> np.ndarray:
        """Return the number of tokens of each sample, summed over its sequences."""
        return self.source.tokens[self.lines]

    def token_ids(self) -> set[int]:
        """Return the ids of all tokens that these samples hold."""
        batches = self.source.table.select(self.lines, ["input_ids"])
        return {one for batch in batches for one in batch["input_ids"].flatten().flatten().unique().to_pylist()}

    def targets_split_by(self, field: str) -> np.ndarray:
        """Return each sample's targets in the sequences where a stored field is true, and false, as [samples, 2]."""
        source, names = self.source.table, ["trained", field]
        schema = pa.schema(map(source.schema.field, names))
        table = pa.Table.from_batches(source.select(self.lines, names), schema).combine_chunks()
        sample_of_sequence, of_sequences = pc.list_parent_indices(table["trained"]), pc.list_flatten(table["trained"])
        edges = pc.list_flatten(of_sequences).to_numpy()
        sequence_of_edge = pc.list_parent_indices(of_sequences).to_numpy()
        targets = np.bincount(sequence_of_edge[::2], edges[1::2] - edges[::2], len(of_sequences))
        places = 2 * sample_of_sequence.to_numpy() + ~pc.list_flatten(table[field]).to_numpy()
        return np.bincount(places, targets, 2 * len(self)).reshape(-1, 2).astype(int)

    def longest_answer(self) -> int:
        """Return the most tokens that are trained in one stretch."""
        in_batches = (of_sequences.flatten().to_numpy() for of_sequences in self._trained_edges())
        return max((int((edges[1::2] - edges[::2]).max(initial=0)) for edges in in_batches), default=0)

    def longest_prompt(self) -> int:
        """Return the most tokens that come before a sequence's first target."""
        return max(pc.max(pc.list_element(of_sequences, 0)).as_py() for of_sequences in self._trained_edges())

    def _trained_edges(self) -> Iterator[pa.ListArray]:
        """Yield, a batch at a time, where each sequence's trained stretches start and end."""
        return (batch["trained"].flatten() for batch in self.source.table.select(self.lines, ["trained"]))

    def answers(self) -> Iterator[str]:
        """Yield the visible text of each answer that the model should learn to give."""
        return chain.from_iterable(self._answers_by_row())

    def exchanges(self) -> Iterator[tuple[str, str]]:
        """Yield each of those answers behind the text that it answers."""
        for record in filter(None, self._to_imitate()):
            yield from zip(labels.questions_in(record), labels.answers_in(record), strict=True)

    def answers_as_written(self) -> Iterator[str]:
        """Yield each of those answers with any spaces around it."""
        for record in filter(None, self._to_imitate()):
            yield from labels.answers_as_written(record)

    def chats(self) -> "Samples":
        """Return the rows that are conversations, and no plain text."""
        rows = self.rows()
        return rows.where(~self.source.starts_text[rows.lines])

    def _answers_by_row(self) -> Iterator[list[str]]:
        return (labels.answers_in(record) if record else [] for record in self._to_imitate())

    def _to_imitate(self) -> Iterator[dict[str, Any] | None]:
        """Yield what each row teaches the model to write, which is nothing for an answer that was rated as bad."""
        return (self.kind.to_imitate(json.loads(line)) for line in self.records())

    def labels(self) -> dict[str, int]:
        """Return how often each label is the answer, or nothing if the answers are not labels."""
        counts, rows = labels.count_labels(self.answers()), self.rows()
        if counts:  # an answer that repeats only because its question does is no label
            first_of_each = np.unique(self.source.questions.with_system[rows._row_numbers], return_index=True)[1]
            different = Samples(self.source, rows.lines[first_of_each])
            if len(different) < len(rows) and len(set(different.answers())) > len(different) / 2:
                return {}
        return {} if self.kind.model_answers and labels.are_numbers(counts) else counts

    def hold_out(self, fraction: float | None, trained: np.ndarray | None = None) -> tuple["Samples", "Samples"]:
        """Return the samples to train on, and those to hold out, which ask none of the same or `trained` questions."""
        rows = self.rows()
        if not (room := splitting.rows_to_hold_out(len(rows), fraction)):
            return self._parted(np.zeros(len(self), bool))
        is_taken = self.source.questions.begin_another_group()[rows._row_numbers]
        if trained is not None:
            is_taken |= rows.begin_among(trained)
        chosen = splitting.groups_to_hold_out(rows.split_keys(), rows._label_numbers(), is_taken, room)
        if not chosen:  # as when each label has only one question
            chosen = splitting.groups_to_hold_out(rows.split_keys(), np.zeros(len(rows), int), is_taken, room)
        return self._parted(np.isin(self.split_keys(), chosen))

    def hold_out_as_in_version_1(self, fraction: float, trained: np.ndarray) -> tuple["Samples", "Samples"]:
        """Return the split of a run with data of version 1, which parted supervised rows by question and answer."""
        is_by_row = self.kind.one_answer_is_right and not self.kind.model_answers  # as only supervised rows are
        keys = self.column("key") if is_by_row else self.source.questions.as_typed[self._row_numbers]
        of_rows, seen = keys[self.source.starts_row[self.lines]], trained if self.kind.model_answers else None
        return self._parted(np.isin(keys, splitting.keys_to_hold_out_in_version_1(of_rows, fraction, seen)))

    def _parted(self, is_held: np.ndarray) -> tuple["Samples", "Samples"]:
        return self.where(~is_held), self.where(is_held)

    def _label_numbers(self) -> np.ndarray:
        """Number each of these rows by its label, or else as their kind does. Without either, all get the same."""
        if known := self.labels():
            numbers = {label: number for number, label in enumerate(sorted(known), 1)}
            last_answers = ("".join(answers[-1:]) for answers in self._answers_by_row())
            return np.array([numbers.get(answer, 0) for answer in last_answers])
        strata = self.kind.strata(self.stored())
        return np.zeros(len(self), int) if strata is None else np.array(strata)

    def where(self, chosen: np.ndarray) -> "Samples":
        """Return the samples that a boolean mask selects."""
        return Samples(self.source, self.lines[chosen])

    def rows(self) -> "Samples":
        """Return one sample for each row. A long text that was split is represented by its first sample."""
        return self.where(self.source.starts_row[self.lines])

    def records(self) -> Iterator[str]:
        """Return the clean record of each row, as JSON."""
        return self.source.table.values(self.rows().lines, "record")


def _sequence(ids: list[int], edges: list[int]) -> Sequence:
    input_ids, targets = array("i", ids), array("i", [IGNORE]) * len(ids)
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        targets[start:end] = input_ids[start:end]
    return Sequence(input_ids, targets)
