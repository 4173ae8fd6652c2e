"""What the library needs to know of a kind of row."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from ascend_recipes.data.kinds.encoded import Encoded, RecordEncoder
from ascend_recipes.data.schemas.columns import Columns
from ascend_recipes.data.schemas.records import Cleaner, Message, Record

Plots = Mapping[str, tuple[str, ...]]  # the names of the logged metrics that are drawn under each title
Stored = Mapping[str, list[list[Any]]]  # by stored field, for each sample, the value of each of its sequences


class RowKind:
    """A kind of row: its columns, its cleaner, its tokens, what is stored with them, and its plots.

    A kind overrides what differs from conversations that are trained as they are. Each of its records must have
    `messages` or `text`, by which rows are held out.
    """

    name: ClassVar[str]  # as a prepared folder and a summary record it. The tools take it as a flag
    description: ClassVar[str] = ""  # the help of that flag
    recipe: ClassVar[str] = "qwen2.5-7b-lora"  # which `preview.py` proposes

    columns: ClassVar[type[Columns]] = Columns
    cleaner: ClassVar[type[Cleaner]] = Cleaner
    usual_length: ClassVar[int] = 2048  # where `--max_length auto` starts
    # The model writes the answers that it is trained on. It may reason freely, and a row's own answer is no target.
    model_answers: ClassVar[bool] = False
    one_answer_is_right: ClassVar[bool] = True  # so that two labels for one question are a conflict
    has_pictures: ClassVar[bool] = False  # so that the tokenizer needs a picture format, and the model its tower

    # The Arrow type, by name, of each value that `encode` puts into a `Span`'s `stored`.
    stored_fields: ClassVar[Mapping[str, str]] = {}
    # The one of those, if any, that is true for a better answer and false for a worse. Evaluation then ranks the two.
    ranking_field: ClassVar[str | None] = None

    plots: ClassVar[Plots] = {}  # of `rewards.png`
    own_score: ClassVar[str] = "loss"  # the held-out score that its trainer measures by itself

    def make_cleaner(
        self, named: dict[str, str] | None, system: str | None, tools: list[dict[str, Any]] | None, data_version: int
    ) -> Cleaner:
        """Return what turns rows into records. `named` is `--columns`, and `data_version` that of a resumed run."""
        return self.cleaner(self.columns(named), system, tools)

    def encode(self, record: Record, encoder: RecordEncoder) -> Encoded:
        """Return a record's samples. Raise `BadRow` if it has none."""
        return encoder.text(record["text"]) if "text" in record else encoder.conversation(record)

    def extras(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return what an objective finds in a sequence's `extras`, given the sequence's stored fields."""
        return stored

    def to_imitate(self, record: Record) -> Record | None:
        """Return the conversation or text whose answers the trained model should give, if the record has one."""
        return record

    def to_avoid(self, record: Record) -> Message | None:
        """Return the answer that the record sets against the one to imitate, if it has one."""
        return None

    def strata(self, stored: Stored) -> list[int] | None:
        """Return a number for each sample, if the held-out rows should have each number in its share."""
        return None

    def describe(self, stored: Stored) -> str:
        """Return what is said of the samples once they are read, beyond how many there are."""
        return ""

    def hint(self, notes: Iterable[str], reasons: Iterable[str]) -> str:
        """Return what a tool says if the rows' notes, or the reasons for skipping some, point to another kind."""
        return ""
