"""The answers of pairs and of rated rows: how long they are, and how many there are of each kind."""

from typing import TYPE_CHECKING

import numpy as np
import pyarrow.compute as pc

from ascend_recipes.data.schemas.preference_rows import Counts

if TYPE_CHECKING:
    from ascend_recipes.data.samples.run_data import Samples


def answer_tokens(samples: "Samples") -> np.ndarray:
    """Return the targets of each sample's preferred and dispreferred answer, as [samples, 2]. An absent one has 0."""
    table = samples.source.table.select(["trained", "preferred"]).take(samples.lines).combine_chunks()
    sample_of_sequence, of_sequences = pc.list_parent_indices(table["trained"]), pc.list_flatten(table["trained"])
    edges, sequence_of_edge = pc.list_flatten(of_sequences).to_numpy(), pc.list_parent_indices(of_sequences).to_numpy()
    targets = np.bincount(sequence_of_edge[::2], edges[1::2] - edges[::2], len(of_sequences))
    places = 2 * sample_of_sequence.to_numpy() + ~pc.list_flatten(table["preferred"]).to_numpy()
    return np.bincount(places, targets, 2 * len(samples)).reshape(-1, 2).astype(int)


def count(samples: "Samples") -> Counts:
    has_good, has_bad = (answer_tokens(samples) > 0).T
    return Counts(*(int(rows.sum()) for rows in (has_good & has_bad, has_good & ~has_bad, has_bad & ~has_good)))
