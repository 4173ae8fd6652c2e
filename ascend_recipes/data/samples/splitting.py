"""Which rows are held out. They are chosen by their hashes, so neither a seed nor their order matters."""

import numpy as np

USUAL_FRACTION = 0.05
MOST_ROWS = 1_000  # under the usual fraction. They tell an accuracy to within 3 points, and more only cost time


def rows_to_hold_out(rows: int, fraction: float | None) -> int:
    """Return how many of that many rows are held out. A `fraction` of None is the usual one, up to `MOST_ROWS`."""
    if fraction is None:
        return min(rows_to_hold_out(rows, USUAL_FRACTION), MOST_ROWS)
    return min(max(1, round(fraction * rows)), rows - 1) if fraction else 0


def groups_to_hold_out(groups: np.ndarray, labels: np.ndarray, is_taken: np.ndarray, room: int) -> list[int]:
    """Return the hashes of whole groups with about `room` rows in all, in which each label has its share.

    Each array has an entry for each row. A group with a row that `is_taken` stays in training, and so does the last
    group of a label.
    """
    keys, group_of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    label_of_group = np.full(len(keys), labels.max(initial=0))
    np.minimum.at(label_of_group, group_of_row, labels)  # where a question has several, the rows' order can't matter
    in_training = np.bincount(label_of_group, sizes)
    free = np.flatnonzero(np.bincount(group_of_row, is_taken) == 0)

    # A group's turn is how far through its label's rows it comes, so all labels are drawn from at the same pace.
    turns = np.empty(len(free))
    for label in np.unique(label_of_group[free]):
        is_of_it = label_of_group[free] == label
        own_sizes = sizes[free[is_of_it]]
        turns[is_of_it] = (own_sizes.cumsum() - own_sizes / 2) / in_training[label]

    chosen, left = [], room
    for group in free[np.argsort(turns, kind="stable")]:
        if not left:
            break
        if sizes[group] <= left and sizes[group] < in_training[label_of_group[group]]:
            chosen.append(int(keys[group]))
            left -= sizes[group]
            in_training[label_of_group[group]] -= sizes[group]
    can_be_spared = free[sizes[free] < in_training[label_of_group[free]]]
    if room and not chosen and len(can_be_spared):  # every group is larger than the room
        return [int(keys[can_be_spared[sizes[can_be_spared].argmin()]])]
    return chosen


def keys_to_hold_out_in_version_1(keys: np.ndarray, fraction: float, seen: np.ndarray | None) -> list[int]:
    """Return the hashes that a run with data of version 1 held out, which it needs in order to resume.

    They are the lowest that make up that share. Those that were `seen` are not taken, unless all were.
    """
    unseen = keys if seen is None else keys[~np.isin(keys, seen)]
    if not (fraction and 0 < len(unseen) < len(keys)):
        return _lowest(keys, fraction)
    share_of_the_unseen = fraction * len(keys) / len(unseen)
    return _lowest(unseen, share_of_the_unseen) if share_of_the_unseen < 1 else unseen.tolist()


def _lowest(keys: np.ndarray, fraction: float) -> list[int]:
    room, chosen = rows_to_hold_out(len(keys), fraction), []
    unique, copies = np.unique(keys, return_counts=True)
    for key, size in zip(unique, copies, strict=True):
        if size <= room:
            chosen.append(key)
            room -= size
        if not room:
            break
    if fraction and not chosen and len(unique) > 1:  # every row has more copies than there is room
        chosen.append(unique[0])
    return chosen
