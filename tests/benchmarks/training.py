"""Training speed beside ms-swift, LLaMA-Factory and TRL, on a CPU. See docs/benchmarks.md."""

import argparse
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from ascend_recipes.base.fetching import model_files

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / ".bench"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = ("ms-swift", "llama-factory", "trl")
OUR_FLAGS = {"ours": "", "ours-512": "--micro_batch_tokens 512", "ours-plain": "--plain"}
CONTENDERS = (*OUR_FLAGS, *PEERS)
LOSS_TOLERANCE = 0.05  # tools differ in their shuffling, and in training the newline after a turn

EVERYONE = """--num_train_epochs 1 --learning_rate 2e-4 --lr_scheduler_type cosine --lora_alpha 32 --lora_dropout 0
    --save_strategy no --report_to none --logging_steps 1 --fp16 false"""
OURS = "--lora_rank 16 --max_length 512 --eval_fraction 0 --recompute none"
SWIFT = """--tuner_type lora --lora_rank 16 --target_modules all-linear --max_length 512 --gradient_checkpointing false
    --check_model false --dataloader_num_workers 0"""
FACTORY = """--stage sft --do_train true --finetuning_type lora --lora_rank 16 --lora_target all --cutoff_len 512
    --disable_gradient_checkpointing true --dataset workload"""
TRL = """--use_peft --lora_r 16 --lora_target_modules all-linear --max_length 512 --activation_checkpointing false
    --assistant_only_loss true"""
# Everyone gets the allocator settings that run.sh gives us.
ON_A_CPU = {"OMP_NUM_THREADS": "2", "MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
ON_A_CPU["SKIP_OPERATORS"] = "onednn_products"  # they help only some CPUs, and the figures must hold without them
ONE_AT_A_TIME = "--per_device_train_batch_size 1 --gradient_accumulation_steps 8"


@dataclass(frozen=True)
class Contest:
    """What differs between a CPU's benchmark and a GPU's."""

    place: str
    model: Path
    flags: dict  # for "everyone", and for each peer
    on_gpu: bool = False

    def command(self, name, data, scratch):
        return command(name, self, data, scratch)


def command(name, contest, data, scratch):
    programs, folder, model = HOME / name / "bin", scratch / "data", contest.model
    folder.mkdir()
    shutil.copyfile(data, folder / "train.jsonl")
    if name == "ms-swift":
        start, own = [programs / "swift", "sft", "--model", model, "--dataset", data], SWIFT
    elif name == "llama-factory":
        roles = {f"{role}_tag": role for role in ("role", "content", "user", "assistant", "system")}
        entry = {"file_name": "train.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}}
        (folder / "dataset_info.json").write_text(json.dumps({"workload": {**entry, "tags": roles}}))
        start = [programs / "llamafactory-cli", "train", "--model_name_or_path", model, "--dataset_dir", folder]
        own = FACTORY
    elif name == "trl":
        start = [programs / "python", "-m", "trl.scripts.sft", "--model_name_or_path", model, "--dataset_name", folder]
        own = TRL
    else:
        start = ["bash", ROOT / "recipes/qwen2.5-7b-lora/run.sh", "--model", model, "--data", data]
        own = f"{OURS} {OUR_FLAGS[name]}"
    flags = f"{own} {EVERYONE} {contest.flags['everyone']} {contest.flags.get(name, '')}"
    return [*start, "--output_dir", scratch / "out", *flags.split()]


def measure(name, contest, data):
    env = {**os.environ, "USE_HF": "1", "HF_HUB_OFFLINE": "1", "PYTHON": sys.executable}
    env["USE_HUB_KERNELS"] = "0"  # on a card, transformers would fetch kernels for the peers, which fails offline
    env |= {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if contest.on_gpu else ON_A_CPU
    log = HOME / f"{name}.log"
    with tempfile.TemporaryDirectory() as folder, log.open("w") as out:
        scratch = Path(folder)
        poll = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=200"]
        watcher = subprocess.Popen(poll, stdout=subprocess.PIPE, text=True) if contest.on_gpu else None
        process = subprocess.Popen(contest.command(name, data, scratch), stdout=out, stderr=out, env=env, cwd=scratch)
        _, status, usage = os.wait4(process.pid, 0)
        peak = usage.ru_maxrss * 1024
        if watcher:
            watcher.terminate()
            peak = max(map(int, watcher.communicate()[0].split())) * 2**20
        if status:
            sys.exit(f"{name} failed. See {log}.")
        if name in PEERS:
            seconds, loss = (last_figure(key, log.read_text()) for key in ("train_runtime", "train_loss"))
            counts = {}
        else:
            summary = json.loads((scratch / "out/summary.json").read_text())
            lines = (scratch / "out/metrics.jsonl").read_text().splitlines()
            seconds, loss = summary["train_seconds"], statistics.mean(json.loads(line)["loss"] for line in lines)
            kept = "samples tokens computed_tokens supervised_tokens generated_tokens generating_seconds"
            counts = {key: summary[key] for key in kept.split() if key in summary}
    return {"seconds": seconds, "loss": loss, "peak_gb": peak / 1e9, **counts}


def last_figure(key, log):
    return float(re.findall(rf"'{key}': '?([-+e\d.]+)", log)[-1])


def fp32_model():
    """Some peers follow the config's dtype, and bf16 is many times slower on most CPUs."""
    folder = HOME / "model"
    shutil.copytree(model_files.fetch(MODEL), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "torch_dtype": "float32"}))
    return folder


def table(runs):
    """The best round of each contender. Returns whether they all reached the same loss."""
    best = {name: min(results, key=lambda result: result["seconds"]) for name, results in runs.items()}
    baseline = "ms-swift" if "ms-swift" in best else list(best)[-1]
    print(f"| | Seconds | Speed ({baseline} = 1) | Peak memory, GB | Mean loss | Every round |\n" + "|---" * 6 + "|")
    for name, result in best.items():
        speed = best[baseline]["seconds"] / result["seconds"]
        rounds = ", ".join(f"{run['seconds']:.1f}" for run in runs[name])
        cells = f"{result['seconds']:.1f} | {speed:.2f} | {result['peak_gb']:.2f} | {result['loss']:.3f} | {rounds}"
        print(f"| {name} | {cells} |")
    return all(abs(result["loss"] / best[baseline]["loss"] - 1) <= LOSS_TOLERANCE for result in best.values())


def on_a_cpu():
    flags = {
        "everyone": f"{ONE_AT_A_TIME} --use_cpu true --bf16 false",
        "ms-swift": "--model_type llama --template chatml --torch_dtype float32",
        "llama-factory": "--template smollm2",
        "trl": "--dtype float32",
    }
    return Contest(f"two threads of an {platform.machine()} CPU", fp32_model(), flags)


def install_peers(names, build="cpu"):
    for peer in (peer for peer in PEERS if peer in names):
        marker = HOME / peer / "installed"
        if not marker.exists() or (marker.read_text().strip() or "cpu") != build:
            subprocess.run(["bash", Path(__file__).parent / "peers/install.sh", peer, HOME / peer, build], check=True)


def compete(contest, workloads, names, rounds, once=()):
    results = {data.stem: {name: [] for name in names} for data in workloads}
    for number in range(1, rounds + 1):  # in turn, so that a slow minute of the machine hits everyone
        for data in workloads:
            for name in (name for name in names if number == 1 or name not in once):
                result = measure(name, contest, data.resolve())
                results[data.stem][name].append(result)
                print(f"Round {number}, {data.stem}, {name}: {result['seconds']:.1f} s", flush=True)
                (HOME / "training.json").write_text(json.dumps(results, indent=2))

    agree = []
    for workload, runs in results.items():
        print(f"\n{workload}, on {contest.place}\n")
        agree.append(table(runs))
    if not all(agree):
        sys.exit(f"\nThe losses differ by more than {LOSS_TOLERANCE:.0%}: the contenders did not do the same work.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", type=Path, help="JSONL files of messages, each row within 512 tokens")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=("ours", "ours-512", *PEERS))
    parser.add_argument("--once", nargs="+", choices=CONTENDERS, default=(), help="run these in the first round only")
    options = parser.parse_args()
    install_peers(options.only)
    compete(on_a_cpu(), options.workloads, options.only, options.rounds, options.once)


if __name__ == "__main__":
    main()
