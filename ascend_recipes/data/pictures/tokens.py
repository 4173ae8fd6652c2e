"""The tokens that stand for a picture among a text's ids, and the positions that they take."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path


@dataclass(frozen=True)
class Picture:
    """One picture, or one page, as a model gets it."""

    file: Path  # in a store, where its name is the hash of its bytes
    page: int
    tokens: int
    columns: int  # of its grid of tokens, or 0 for a model that numbers them in one row, as it does text

    @property
    def name(self) -> str:
        """What tells it from every other picture."""
        return f"{self.file.name}-{self.page}"


class PictureToken(int):
    """One of a picture's tokens, in place of the id that a tokenizer gives all of them alike.

    As a number it is negative, and follows from the picture's hash. So whatever compares ids, to share a prefix or to
    find an earlier answer, never takes one picture for another.
    """

    picture: Picture
    index: int  # among the picture's tokens

    @property
    def offsets(self) -> tuple[int, int, int]:
        """What it adds to its position on each of the three axes: time, row and column."""
        row, column = divmod(self.index, self.picture.columns) if self.picture.columns else (0, 0)
        return 0, row, column

    @property
    def step(self) -> int:
        """How far the next token's position lies beyond its own. Text goes on behind a grid's longer side."""
        picture = self.picture
        if not picture.columns:
            return 1
        return max(picture.columns, picture.tokens // picture.columns) if self.index == picture.tokens - 1 else 0


def tokens_of(picture: Picture) -> list[PictureToken]:
    number = -1 - int(picture.file.name[:15], 16) - picture.page  # 60 bits, which a tensor of ids can hold
    tokens = [PictureToken(number) for _ in range(picture.tokens)]
    for index, token in enumerate(tokens):
        token.picture, token.index = picture, index
    return tokens


def with_pictures(ids: Iterable[int], placeholder: int, pictures: Iterable[Picture]) -> list[int]:
    """Return the ids with the pictures' own tokens, in order, in place of each `placeholder`."""
    tokens = (token for picture in pictures for token in tokens_of(picture))
    return [next(tokens) if one == placeholder else one for one in ids]


def step_of(token: int) -> int:
    """Return how far the position of the next token lies beyond this one's."""
    return token.step if isinstance(token, PictureToken) else 1


def positions_of(ids: Iterable[int]) -> list[int]:
    """Return each token's position, and then that of one more. All tokens of a grid have that of its first."""
    return list(accumulate(map(step_of, ids), initial=0))


def text_of(ids: Iterable[int]) -> list[int]:
    """Return the ids that a tokenizer can decode."""
    return [one for one in ids if one >= 0]
