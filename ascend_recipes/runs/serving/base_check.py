"""The part of an adapter's `serve.sh` that finds the base model, and refuses one with other weights."""

import inspect
import shlex

from ascend_recipes.base.fetching import model_files
from ascend_recipes.base.fetching.model_files import ModelSource

_FINDING = """# The base model: MODEL=FOLDER, or else the files that the adapter was trained on.
model={folder}
model=${{MODEL:-$model}}
if [ -d "$model" ]; then
  {check}
elif [ -n "${{MODEL:-}}" ]; then
  fail "MODEL=$MODEL is not a folder. Give the one that holds the base model."
else
  {if_it_is_gone}
fi"""
_CHECK = """weights=$("$python" -I -c {program} "$model")
  [ "$weights" = {expected} ] ||
    fail "The weights in $model are not the files that this adapter was trained on. Give those as MODEL=FOLDER."
"""
_PROGRAM = """import hashlib, sys
from pathlib import Path
{functions}
print(sample_of_weights(Path(sys.argv[1])) + sample_of_later_shards(Path(sys.argv[1])))"""
_FROM_THE_HUB = """model={name}  # on Hugging Face, as it was then
  unset VLLM_USE_MODELSCOPE
  set -- --revision {revision} "$@"
"""
_GONE = 'fail "The base model is no longer in $model. Say where it is now with MODEL=FOLDER."'


def shell(base: ModelSource) -> str:
    """Return the shell that sets `model`. It needs the script's `fail` and `$python`."""
    record, check, if_it_is_gone = base.describe(), ":", _GONE
    if record["weights"]:  # of .bin files, no hash is kept
        functions = map(inspect.getsource, (model_files.sample_of_weights, model_files.sample_of_later_shards))
        program = shlex.quote(_PROGRAM.format(functions="".join(functions)))
        check = _CHECK.format(program=program, expected=record["weights"] + record["later_shards"]).rstrip()
    if revision := record.get("revision"):
        if_it_is_gone = _FROM_THE_HUB.format(name=shlex.quote(base.name), revision=shlex.quote(revision)).rstrip()
    return _FINDING.format(folder=shlex.quote(str(base.folder())), check=check, if_it_is_gone=if_it_is_gone)
