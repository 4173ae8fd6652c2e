"""The peak memory of merging and of the GGUF export, at Qwen2.5-7B's shape. It needs `../shared`, and 30 GB of disk."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.helpers import results, support


def random_like(weight, dtype):
    return torch.empty(weight.shape).normal_(0, 0.02).to(dtype)


def write_run(base, run):
    """A base with random weights in bf16, and the folder of a LoRA run on it."""
    for folder in (base, run):
        shutil.copytree(support.SHARED / "models/tokenizer-qwen2.5", folder, copy_function=shutil.copyfile)
        folder.chmod(0o755)
    shutil.copyfile(support.SHARED / "models/Qwen2.5-7B-Instruct/config.json", base / "config.json")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(base))
        shapes = model.state_dict()
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        adapted = get_peft_model(model, lora)
    weights = ((name, random_like(weight, torch.bfloat16)) for name, weight in shapes.items())
    support.tool_module("_exporting.weight_files").write(base, weights)
    adapter = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    save_file(
        {name: random_like(one, torch.float32) for name, one in adapter.items()}, run / "adapter_model.safetensors"
    )
    adapted.peft_config["default"].save_pretrained(run)
    summary = {"format_version": 1, "base_model": {"name": str(base)}, "settings": {}}
    (run / "summary.json").write_text(json.dumps(summary))


def peak_bytes(*argv, **options):
    """Run a script, and read its peak from the process itself: a child's `ru_maxrss` starts at its parent's size."""
    with subprocess.Popen([sys.executable, *map(str, argv)], **options) as process:
        while process.poll() is None:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = int(found[1]) * 1024
            time.sleep(0.1)
    assert process.returncode == 0
    return peak


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        base, run, out = (Path(name, part) for part in ("base", "run", "out"))
        write_run(base, run)
        for tool in (results.GGUF, results.MERGE):
            print(f"{tool.name}: {peak_bytes(tool, run, out) / 2**30:.1f} GiB", flush=True)
            shutil.rmtree(out)
