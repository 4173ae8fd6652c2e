"""The table of what fits which chip in each recipe's README, as `--plan` estimates it. It needs `../shared`."""

import contextlib
import io
import json
import shutil
import tempfile
from pathlib import Path

from tests.helpers import pictures, support, tiny
from tests.helpers.support import DPO, FULL, GRPO, HYBRID, MOE, OLD_CHIPS, QLORA, RECIPE, SHARED

CHIPS = {"Ascend910B2": "910B1 to B3, 64 GB", "Ascend910B4": "910B4, 32 GB"}
OLDER = {"Ascend310P3": "310P, 21 GB", "Ascend310P3-44GB": "310P, 44 GB", "Ascend910B": "First 910, 32 GB"}
# Qwen2.5-1.5B differs from the 0.5B, whose config we have, in these.
ONE_AND_A_HALF = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12}
CASES = {
    RECIPE: (
        "Qwen2.5-7B-Instruct",
        [(1, 2048, ""), (1, 8192, ""), (1, 32768, ""), (1, 131072, "--yarn_factor 4"), (1, 8192, "--quantize nf4")],
    ),
    DPO: ("Qwen2.5-7B-Instruct", [(1, 2048, ""), (1, 8192, ""), (1, 32768, ""), (1, 8192, "--quantize nf4")]),
    GRPO: (
        "Qwen2.5-1.5B-Instruct",
        [(1, 1024, ""), (1, 1024, "--max_new_tokens 4096"), (1, 4096, "--max_new_tokens 4096 --num_generations 16")],
    ),
    QLORA: (
        "Qwen3-32B",
        [
            (2, 2048, ""),
            (2, 2048, "--lora_rank 8 --lora_targets q_proj,v_proj"),
            (2, 8192, ""),
            (1, 32768, ""),
            *((n, 2048, "--quantize none --deepspeed zero3") for n in (2, 8)),
        ],
    ),
    FULL: ("Qwen2-7B-Instruct", [(1, 2048, ""), (2, 2048, ""), (4, 2048, ""), (8, 2048, ""), (8, 8192, "")]),
    HYBRID: ("Qwen3.5-0.8B", [(1, 2048, ""), (1, 8192, ""), (1, 32768, "")]),
    MOE: (
        "DeepSeek-V2-Lite",
        [(8, 2048, ""), (8, 8192, "--lora_routed_experts"), (2, 2048, ""), (1, 2048, "--deepspeed none")],
    ),
    pictures.RECIPE: (
        "Qwen3-VL-4B-Instruct",
        [(1, 2048, ""), (1, 2048, "--quantize nf4"), (1, 8192, "--max_image_tokens 4096")],
    ),
    OLD_CHIPS: ("Qwen2.5-7B-Instruct", [(1, 2048, ""), (1, 4096, ""), (1, 8192, ""), (1, 8192, "--quantize nf4")]),
}


def write_case(scratch, model, rows):
    (scratch / "model").mkdir(exist_ok=True)
    tiny.tokenizer().save_pretrained(scratch / "model")  # any will do, since the rows fill --max_length
    for source in (SHARED / "models" / model.replace("1.5B", "0.5B")).iterdir():
        shutil.copyfile(source, scratch / "model" / source.name)
    if "VL" in model:  # which needs the tokens for pictures, and its own template
        (scratch / "model/chat_template.jinja").unlink()
        shutil.copyfile(SHARED / "models/tokenizer-qwen3/tokenizer.json", scratch / "model/tokenizer.json")
        for number in range(8):
            pictures.save(scratch / f"{number}.jpg", number, (2480, 3508))  # A4, at 300 dots an inch
    if "1.5B" in model:
        config = scratch / "model/config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | ONE_AND_A_HALF))
    support.write_jsonl(scratch / "rows.jsonl", rows)


def full_rows(recipe, length):
    """Of a pair, the prompt and each answer take half of the length, less the template's own tokens."""
    if recipe == GRPO:
        return [{"question": f"{i}" + " late" * (length - 120), "answer": "7"} for i in range(8)]
    if recipe == pictures.RECIPE:
        return [{"image": f"{i}.jpg", "answer": "late " * (length // 3)} for i in range(8)]
    if recipe != DPO:
        return [{"text": f"{i}" + " late" * (length - 2)} for i in range(8)]
    half = " late" * (length // 2 - 48)
    return [{"prompt": f"{i}{half}", "chosen": f"a{half}", "rejected": f"b{half}"} for i in range(8)]


def plan(recipe, scratch, *flags):
    with (
        contextlib.suppress(SystemExit),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        common = ["--model", scratch / "model", "--data", scratch / "rows.jsonl", "--output_dir", scratch / "out"]
        common += ["--per_device_train_batch_size", 1]  # the rows are text, but stand for chats too
        support.run_script(recipe / "train.py", *common, "--plan", "--eval_fraction", 0, *flags)
    found = json.loads((scratch / "out/plan.json").read_text())
    shutil.rmtree(scratch / "out")
    return found


def cell(recipe, plan):
    chosen, parts = plan["settings"], [f"{plan['peak_bytes'] / 2**30:.0f} GiB"]
    parts += [f"`{chosen['deepspeed']}`"] * (recipe == FULL)
    parts += [f"{chosen['recompute']} layers recomputed"] * bool(chosen["recompute"])
    parts += [f"pieces of {chosen['micro_batch_tokens']:,}"] * (chosen["micro_batch_tokens"] < chosen["max_length"])
    parts += [f"host {plan['host_bytes'] / 2**30:.0f} GiB"] * ("offload" in str(chosen["deepspeed"]))
    return ", ".join(parts) if plan["fits"] else "does not fit"


def table(recipe):
    chips = OLDER if recipe == OLD_CHIPS else CHIPS
    lines = [
        f"| Cards | `--max_length` | Other flags | {' | '.join(chips.values())} |",
        "|---" * (3 + len(chips)) + "|",
    ]
    with tempfile.TemporaryDirectory() as folder:
        scratch, (model, cases) = Path(folder), CASES[recipe]
        for cards, length, more in cases:
            write_case(scratch, model, full_rows(recipe, length))
            flags = ["--cards", cards, "--max_length", length, *more.split()]
            cells = [cell(recipe, plan(recipe, scratch, "--chip", chip, *flags)) for chip in chips]
            lines.append(f"| {cards} | {length:,} | {more and f'`{more}`'} | {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    for recipe in CASES:
        print(f"\n{recipe.name}\n\n{table(recipe)}", flush=True)
