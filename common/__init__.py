"""What recipes share. `docs/code.md` lists the names that they may rely on, and tours the library beneath.

The environment: `env.sh` finds CANN and starts the ranks, through `launch`. A script first imports `preflight`, which
checks torch-npu, or `host_only` if it needs no card.

Tokens: the package `tokenization` applies the model's chat template, and says which tokens are trained.

DeepSpeed: `ds_config` reads and completes its configs, and starts it over HCCL.

A run: `recipe` has the stages, `inputs` those that read the data, `run_checks` what a run is held against, and
`objectives` the losses. The packages `training` and `rollouts` have the trainers.

`cli` is the `ascend-recipes` command.
"""

from pathlib import Path

from ascend_recipes import HOME

__all__ = ["FOLDER", "HOME"]

FOLDER = Path(__file__).resolve().parent
