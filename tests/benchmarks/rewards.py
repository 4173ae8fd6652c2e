"""GRPO beside TRL, on a CPU. See docs/benchmarks.md."""

import argparse
from pathlib import Path

from tests.benchmarks import training
from tests.helpers import support

PROMPTS = 8
# It leaves no group equal.
REWARD = "def checksum(completion_ids, **_):\n    return [sum(ids) / 1e6 for ids in completion_ids]\n"
EVERYONE = f"{training.EVERYONE} --num_generations 8 --temperature 1 --beta 0 --use_cpu true --bf16 false"
OURS = f"{training.OURS} --max_new_tokens 32 --reward reward.py:checksum --gradient_accumulation_steps {PROMPTS}"
TRL = """--use_peft --lora_r 16 --lora_target_modules all-linear --activation_checkpointing false --dtype float32
    --max_completion_length 32 --reward_funcs reward.checksum --top_k 0 --top_p 1 --repetition_penalty 1"""


class OnPrompts(training.Contest):
    """`flags["trl"]` is its number of answers in a training pass."""

    def command(self, name, data, scratch):
        (scratch / "data").mkdir()
        (scratch / "reward.py").write_text(REWARD)
        prompts = [{"prompt": row["messages"][:-1]} for row in support.read_jsonl(data)[:PROMPTS]]
        rows = support.write_jsonl(scratch / "data/train.jsonl", prompts)
        if name == "trl":
            start = [training.HOME / "trl/bin/python", "-m", "trl.scripts.grpo", "--model_name_or_path", self.model]
            start, batch = [*start, "--dataset_name", rows.parent], self.flags["trl"]
            own = f"{TRL} --per_device_train_batch_size {batch} --gradient_accumulation_steps {8 * PROMPTS // batch}"
        else:
            start, own = ["bash", support.GRPO / "run.sh", "--model", self.model, "--data", rows], OURS
        return [*start, "--output_dir", scratch / "out", *f"{own} {EVERYONE}".split()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=Path, default=support.SHARED / "bench/long-system-prompt.jsonl")
    parser.add_argument("--trl_batches", type=int, nargs="+", default=[1, 4, 8], help="answers in a pass: a round each")
    options = parser.parse_args()
    training.install_peers(["trl"])
    usual, runs = training.on_a_cpu(), {"ours": [], "trl": []}
    for number, batch in enumerate(options.trl_batches, 1):
        contest = OnPrompts(usual.place, usual.model, {"trl": batch})
        for name, results in runs.items():
            results.append(training.measure(name, contest, options.chats.resolve()))
            print(f"Round {number}, {name}: {results[-1]['seconds']:.1f} s", flush=True)
    ours, trl = (min(results, key=lambda result: result["seconds"]) for results in runs.values())
    log = (training.HOME / "trl.log").read_text()  # of the last round; every round draws the same answers
    their_length = training.last_figure("completions/mean_length", log)
    print(
        f"\nOn {usual.place}, the best rounds: {trl['seconds'] / ours['seconds']:.2f} times TRL's speed.\n"
        f"Ours: {ours['seconds']:.1f} s, of which {ours['generating_seconds']:.1f} generating; "
        f"{ours['peak_gb']:.2f} GB; {ours['generated_tokens'] / 8 / PROMPTS:.1f} tokens in an answer.\n"
        f"TRL: {trl['seconds']:.1f} s; {trl['peak_gb']:.2f} GB; {their_length:.1f} tokens in an answer."
    )


if __name__ == "__main__":
    main()
