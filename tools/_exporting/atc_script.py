"""`atc.sh`, which compiles an exported graph for one Ascend chip."""

from pathlib import Path
from typing import Any

from ascend_recipes.base.console import say

from _exporting import onnx_graph

_WITHOUT_SHAPE_RANGES = "ascend310b"  # Atlas 200I/500 A2
_SCRIPT = """#!/usr/bin/env bash
# Compiles model.onnx for {chip}. It needs CANN, with its set_env.sh sourced, and no card. Arguments go on to atc.
# If the card's host has another processor than this machine: bash atc.sh --host_env_os=linux --host_env_cpu=aarch64
# {how_to_call}
set -euo pipefail
cd "$(dirname "${{BASH_SOURCE[0]}}")"

shapes="input_ids:1,{new};attention_mask:1,{total};position_ids:1,{new}"
for layer in {{0..{last}}}; do
  shapes+=";past_key_values.$layer.key:{cache};past_key_values.$layer.value:{cache}"
done
atc --framework=5 --model=model.onnx --output=model --soc_version={chip} --input_format=ND \\
  --input_shape="$shapes" --precision_mode_v2={precision}{more} "$@"

for compiled in model_linux_*.om; do
  [ -e "$compiled" ] || continue
  echo "$compiled runs only on a host with the processor in its name. For another, run atc.sh again with" \\
    "--host_env_os=linux and --host_env_cpu=aarch64 or x86_64." >&2
done
if [ -d weight ]; then
  echo "The weights are in the folder weight/. Copy it with the .om file, and keep the two side by side." >&2
fi
"""
_WITH_RANGES = "ATC takes no empty tensor: start the cache with one position, and put a 0 for it in attention_mask."
_WITH_FIXED_SHAPES = "Each call takes one token and a full cache: mask its unused positions, and then drop its first."


def write(folder: Path, chip: str, config: Any, max_length: int, dtype: str) -> None:
    """Write `atc.sh` beside `model.onnx`.

    It sets the precision, since ATC's default would put the norms in fp16 too, where their squares overflow.
    """
    if chip.lower().startswith(_WITHOUT_SHAPE_RANGES):
        new, past, total, how_to_call = "1", str(max_length), str(max_length + 1), _WITH_FIXED_SHAPES
        say(f"{chip} takes no range of shapes, so atc.sh fixes them. {how_to_call}")
    else:
        new, past, total, how_to_call = f"1~{max_length}", f"1~{max_length}", f"2~{max_length + 1}", _WITH_RANGES
    script = _SCRIPT.format(
        chip=chip,
        how_to_call=how_to_call,
        new=new,
        total=total,
        last=config.num_hidden_layers - 1,
        cache=",".join(map(str, onnx_graph.cache_shape(config, 1, past))),
        precision="origin" if dtype == "fp16" else "cube_fp16in_fp32out",
        more=" --external_weight=1" if (folder / "model.onnx.data").exists() else "",
    )
    (folder / "atc.sh").write_text(script, encoding="utf-8")
    (folder / "atc.sh").chmod(folder.stat().st_mode & 0o777)
