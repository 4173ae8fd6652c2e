"""The library beneath `common`, the recipes and the tools. Its names may change in any release.

A package imports only from those on a later line. `docs/code.md` tours them.

    models            loading a base model, an adapter or a finished run's model
    answers, memory   generating and scoring answers; the plan of a run's memory
    fast, runs        the fast path; a run's flags, its folder, and serving its result
    data, devices     from files to samples and batches; the card and the other ranks
    base              messages, errors, the machine and the hubs
"""

from pathlib import Path

LIBRARY = Path(__file__).resolve().parent
# Where the recipes, tools, configs and samples are: in a checkout beside this package, and once installed inside it.
HOME = LIBRARY / "bundled" if (LIBRARY / "bundled").is_dir() else LIBRARY.parent
