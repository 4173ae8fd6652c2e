"""The library beneath `common`, the recipes and the tools. Its names may change in any release.

A package imports only from those on a lower layer, and never from one beside it. `docs/code.md` tours them.

- `models`, layer 5: loading a base model, an adapter or a finished run's model.
- `answers`, layer 4: generating and scoring answers.
- `memory`, layer 4: the plan of a run's memory.
- `fast`, layer 3: the fast path.
- `runs`, layer 3: a run's flags, its folder, and serving its result.
- `data`, layer 2: from files to samples and batches.
- `devices`, layer 2: the card and the other ranks.
- `base`, layer 1: messages, errors, the machine and the hubs.
"""

from pathlib import Path

LIBRARY = Path(__file__).resolve().parent
# Where the recipes, tools, configs and samples are: in a checkout beside this package, and once installed inside it.
HOME = LIBRARY / "bundled" if (LIBRARY / "bundled").is_dir() else LIBRARY.parent
