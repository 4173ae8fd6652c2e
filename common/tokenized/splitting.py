"""Which rows are held out. They are chosen by their hashes, so neither a seed nor their order matters."""

import numpy as np


def keys_to_hold_out(keys: np.ndarray, fraction: float, seen: np.ndarray | None = None) -> list[int]:
    """Return the hashes of that share of the rows. Those that were `seen` are not taken, unless all were."""
    unseen = keys if seen is None else keys[~np.isin(keys, seen)]
    if not (fraction and 0 < len(unseen) < len(keys)):
        return _lowest(keys, fraction)
    share_of_the_unseen = fraction * len(keys) / len(unseen)
    return _lowest(unseen, share_of_the_unseen) if share_of_the_unseen < 1 else unseen.tolist()


def _lowest(keys: np.ndarray, fraction: float) -> list[int]:
    """Return the lowest hashes that make up that share, each with all its duplicates."""
    room = min(max(1, round(fraction * len(keys))), len(keys) - 1) if fraction else 0
    chosen = []
    for key, copies in zip(*np.unique(keys, return_counts=True), strict=True):
        if copies <= room:
            chosen.append(key)
            room -= copies
        if not room:
            break
    if fraction and not chosen:  # every row has more copies than there is room
        unique = np.unique(keys)
        if len(unique) > 1:
            chosen.append(unique[0])
    return chosen
