"""DPO beside ms-swift and TRL, on a CPU. See docs/benchmarks.md."""

import argparse
import random
from pathlib import Path

from transformers import AutoTokenizer

from tests.benchmarks import training
from tests.helpers import support

PAIRS = 64
EVERYONE = f"{training.EVERYONE} --learning_rate 2e-5 --beta 0.1"
OURS = f"{training.OURS} --sft_weight 0"
SWIFT = f"{training.SWIFT} --rlhf_type dpo"
TRL = "--use_peft --lora_r 16 --lora_target_modules all-linear --max_length 512 --activation_checkpointing false"


class OnPairs(training.Contest):
    def command(self, name, data, scratch):
        programs, pairs = training.HOME / name / "bin", support.read_jsonl(data)
        (scratch / "data").mkdir()
        rows = support.write_jsonl(scratch / "data/train.jsonl", [in_the_shape_of(name, pair) for pair in pairs])
        if name == "ms-swift":
            start, own = [programs / "swift", "rlhf", "--model", self.model, "--dataset", rows], SWIFT
        elif name == "trl":
            start, own = [programs / "python", "-m", "trl.scripts.dpo", "--model_name_or_path", self.model], TRL
            start += ["--dataset_name", rows.parent]
        else:
            start = ["bash", support.DPO / "run.sh", "--model", self.model, "--data", rows]
            own = f"{OURS} {training.OUR_FLAGS[name]}"
        flags = f"{own} {EVERYONE} {self.flags['everyone']} {self.flags.get(name, '')}"
        return [*start, "--output_dir", scratch / "out", *flags.split()]


def in_the_shape_of(name, pair):
    """With the system prompt that the model's template would add, since ms-swift's would add none."""
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    *prompt, chosen = support.chat(pair["prompt"], pair["chosen"], system=system)["messages"]
    if name == "ms-swift":
        return {"messages": [*prompt, chosen], "rejected_response": pair["rejected"]}
    return {"prompt": prompt, "chosen": [chosen], "rejected": [chosen | {"content": pair["rejected"]}]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=Path, default=support.SHARED / "data/pandalm_pairs_en.jsonl")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["ours", "ours-512", "ms-swift", "trl"])
    options = parser.parse_args()
    training.install_peers(options.only)
    usual = training.on_a_cpu()
    tokenizer = AutoTokenizer.from_pretrained(usual.model)

    def fits(pair):
        return all(len(tokenizer.encode(pair["prompt"] + pair[side])) < 470 for side in ("chosen", "rejected"))

    drawn = random.Random(0).sample(list(filter(fits, support.read_jsonl(options.pairs))), PAIRS)
    workload = support.write_jsonl(training.HOME / "pairs.jsonl", drawn)
    training.compete(OnPairs(usual.place, usual.model, usual.flags), [workload], options.only, options.rounds)


if __name__ == "__main__":
    main()
