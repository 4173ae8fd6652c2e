"""Training speed beside the peers on one CUDA card: the shape of Qwen2.5-7B, with random weights, in bf16.

It makes its own model and rows, so only installing the peers needs a network.
"""

import argparse
import random
import sys

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from tests.benchmarks import training
from tests.benchmarks.training import HOME, PEERS
from tests.helpers import support, tiny

ONE_TOKEN_WORDS = ["order", "refund", "parcel", "late", "where", "thanks"]


def make_model(folder, sizes, device):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device(device):
        config = Qwen2Config(**sizes, eos_token_id=tokenizer.eos_token_id)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder


def make_workload(name, rows, system, question, answer):
    """Lengths in tokens, like those of the CPU's workloads."""
    rng = random.Random(name)

    def text(length):
        return " ".join(rng.choices(ONE_TOKEN_WORDS, k=length))

    prompt = text(system)
    chats = [
        support.chat(*(text(rng.randint(5, 2 * n)) for n in (question, answer)), system=prompt) for _ in range(rows)
    ]
    return support.write_jsonl(HOME / f"{name}.jsonl", chats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=training.CONTENDERS, default=("ours", *PEERS))
    parser.add_argument("--batch", type=int, choices=(1, 2, 4, 8), default=8, help="of the peers, in a step of 8")
    parser.add_argument("--install", action="store_true", help="only install the peers, which needs no card")
    parser.add_argument("--rehearse", action="store_true", help="try every command with a tiny model on the CPU")
    options = parser.parse_args()
    on_gpu = not options.rehearse
    if on_gpu and not options.install and not torch.cuda.is_available():
        sys.exit("There is no CUDA card. `make bench` is the benchmark for a CPU.")
    HOME.mkdir(exist_ok=True)
    training.install_peers(options.only, "cuda" if on_gpu else "cpu")
    if options.install:
        return

    sizes = tiny.SEVEN_B if on_gpu else {**tiny.SIZES, "vocab_size": tiny.VOCABULARY}
    model = make_model(HOME / ("7b" if on_gpu else "tiny"), sizes, "cuda" if on_gpu else "cpu")
    rows = 512 if on_gpu else 16
    workloads = [make_workload("short-chats", rows, 20, 35, 50), make_workload("long-system-prompt", rows, 260, 35, 70)]
    batch = f"--per_device_train_batch_size {options.batch} --gradient_accumulation_steps {8 // options.batch}"
    cut = "--truncation_strategy right"  # as the others do: by default it drops a row that is too long
    flags = {
        "everyone": f"--bf16 true --use_cpu {not on_gpu}",
        "ms-swift": f"{batch} {cut} --model_type qwen2 --template qwen2_5 --torch_dtype bfloat16",
        "llama-factory": f"{batch} --template qwen",
        "trl": f"{batch} --dtype bfloat16",
    }
    place = torch.cuda.get_device_name() if on_gpu else "a tiny model, whose figures mean nothing"
    training.compete(training.Contest(place, model, flags, on_gpu), workloads, options.only, options.rounds)


if __name__ == "__main__":
    main()
