"""Whose targets a forward pass scores."""

from dataclasses import dataclass

from ascend_recipes.data.batches.packing import Piece, Sequence


@dataclass(frozen=True)
class Targets:
    """Target i belongs to `sequences[owners[i]]`, and stands there at `offsets[i]`."""

    sequences: list[Sequence]
    owners: list[int]
    offsets: list[int]

    @classmethod
    def of(cls, one: Piece | Sequence) -> "Targets":
        """Return the targets of one forward pass, in the order in which it scores them."""
        if isinstance(one, Piece):
            return cls(one.sequences, one.owners, one.offsets)
        return cls([one], [0] * one.supervised, one.target_offsets())

    @classmethod
    def joined(cls, parts: list["Targets"]) -> "Targets":
        """Return the targets of several passes, end to end. A sequence that is in several is listed once."""
        whole, numbers = cls([], [], []), dict[int, int]()
        for part in parts:
            for sequence in part.sequences:
                if id(sequence) not in numbers:
                    numbers[id(sequence)] = len(whole.sequences)
                    whole.sequences.append(sequence)
            whole.owners.extend(numbers[id(part.sequences[owner])] for owner in part.owners)
            whole.offsets.extend(part.offsets)
        return whole
