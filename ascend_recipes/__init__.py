"""The library beneath `common`, the recipes and the tools. Its names may change in any release.

A package imports only from those on a lower floor, and never from one beside it. `docs/code.md` tours them.

- `models`, floor 5: loading a base model, an adapter or a finished run's model.
- `answers`, floor 4: generating and scoring answers.
- `memory`, floor 4: the plan of a run's memory.
- `fast`, floor 3: the fast path.
- `runs`, floor 3: a run's flags, its folder, and serving its result.
- `data`, floor 2: from files to samples and batches.
- `devices`, floor 2: the card and the other ranks.
- `base`, floor 1: messages, errors, the machine and the hubs.
"""

from pathlib import Path

LIBRARY = Path(__file__).resolve().parent
# Where the recipes, tools, configs and samples are: in a checkout beside this package, and once installed inside it.
HOME = LIBRARY / "bundled" if (LIBRARY / "bundled").is_dir() else LIBRARY.parent
