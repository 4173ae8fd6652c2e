"""`--max_length auto`: as long as the longest row, within what the model reads."""

import math
from typing import Any

import numpy as np
from transformers import AutoConfig

from ascend_recipes.base.console import UserError, count
from ascend_recipes.base.fetching import yarn
from ascend_recipes.data.kinds.row_kind import RowKind
from ascend_recipes.data.samples.prepared import Prepared

AUTO = "auto"
_NO_LIMIT = 2**31 - 1
_MOST_LOST, _FEW_ROWS = 0.05, 5


class RowsTooLong(UserError):
    """Too many rows would be cut or lost. The longest has `longest` tokens."""

    def __init__(self, message: str, longest: int) -> None:
        super().__init__(message)
        self.longest = longest


def limit_of(model_folder: str, yarn_factor: float | None = None) -> int:
    """Return the most tokens that the model reads."""
    try:
        config = AutoConfig.from_pretrained(model_folder, trust_remote_code=False)
    except Exception:  # a preview needs only a tokenizer, and a run says what is wrong when it builds the model
        return _NO_LIMIT
    return getattr(yarn.stretch(config, yarn_factor).get_text_config(), "max_position_embeddings", None) or _NO_LIMIT


def how_to_read_more(model_folder: str, tokens: int) -> str:
    """Return the flag with which the model reads that many tokens, as a sentence, or "" if it has none."""
    native = yarn.native_length(AutoConfig.from_pretrained(model_folder, trust_remote_code=False))
    return f" With --yarn_factor {math.ceil(tokens / native)}, this model reads them all." if native else ""


def up_to(limit: int, kind: RowKind) -> dict[str, Any]:
    """Return the fields of `ReadOptions` under which the length follows the data, up to `limit`."""
    limit = max(2, limit)
    return {"max_length": min(kind.usual_length, limit), "longest_allowed": limit}


def needed(source: Prepared) -> np.ndarray:
    """Return the length that each sound row needs in order to lose nothing."""
    lengths = source.table.column("whole_length")[source.starts_row]
    return lengths[lengths > 0]


def may_be_lost(rows: int) -> int:
    """Return how many of that many rows `auto` may cut or skip."""
    return max(_FEW_ROWS, int(_MOST_LOST * rows))


def advice(source: Prepared, longest_allowed: int | None) -> str:
    """Return what to say of the rows that are too long, if any are. Refuse a length of `auto` that loses too many."""
    lengths, limit = needed(source), longest_allowed or source.manifest["settings"]["max_length"]
    lost = int((lengths > limit).sum())
    if not lost:
        return ""
    if longest_allowed:
        too_long = f"{lost:,} of {count(len(lengths), 'row')} need more than the {limit:,} tokens that fit"
        if lost > may_be_lost(len(lengths)):
            raise RowsTooLong(
                f"{too_long}, and would be cut or lost; the longest has {lengths.max():,}. Split those rows, or choose "
                f"a --model that reads more. To go on with what fits, pass --max_length {limit}.",
                int(lengths.max()),
            )
        return f"{too_long}."
    enough = np.quantile(lengths, 0.99, method="inverted_cdf")
    if enough <= limit:
        return f"--max_length {limit} keeps over 99% of the rows whole. All of them would take {lengths.max()}."
    return f"--max_length {enough} would keep 99% of the rows whole; it is now {limit}."
