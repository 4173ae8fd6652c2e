"""Three epochs on 48 receipts beside ms-swift and TRL, and our memory with more pictures. See docs/benchmarks.md."""

import argparse
import io
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import xlsxwriter
from transformers import AutoConfig, AutoModelForImageTextToText

from ascend_recipes.base.fetching import model_files
from tests.benchmarks import training
from tests.benchmarks.training import HOME, ROOT

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CONTENDERS = ("ours", "ours-onednn", "ms-swift", "trl")
TILE_PIXELS, TILE_TOKENS = 512, 64
IN_THE_TEXT_MODEL = r"model\.text_model\.layers\..*_proj"
SWIFT = """--tuner_type lora --lora_rank 16 --gradient_checkpointing false --vit_gradient_checkpointing false
    --check_model false --dataloader_num_workers 0 --model_type idefics3 --template smolvlm --torch_dtype float32"""
TRL = "--use_peft --lora_r 16 --activation_checkpointing false --dtype float32"


@dataclass(frozen=True)
class WithPictures(training.Contest):
    side: int = 1  # of a picture, in tiles

    def command(self, name, data, scratch):
        programs, folder = HOME / name / "bin", scratch / "data"
        folder.mkdir()
        if name == "ms-swift":
            plugin = Path(__file__).parent / "smolvlm_in_swift.py"
            start = [programs / "swift", "sft", "--model", self.model, "--external_plugins", plugin]
            start += ["--dataset", _written(folder, data, _for_swift), "--target_regex", IN_THE_TEXT_MODEL]
            own = SWIFT
        elif name == "trl":
            start = [programs / "python", "-m", "trl.scripts.sft", "--model_name_or_path", self.model]
            start += ["--dataset_name", _written(folder, data, _for_trl).parent]
            start, own = [*start, "--lora_target_modules", IN_THE_TEXT_MODEL], TRL
        else:  # with an empty cache, so that the tower's one pass over each picture is timed too
            start = ["env", f"HF_DATASETS_CACHE={folder}", *["SKIP_OPERATORS="] * (name == "ours-onednn")]
            start += ["bash", ROOT / "recipes/qwen3-vl-4b-lora/run.sh"]
            tokens = TILE_TOKENS * (self.side**2 + (self.side > 1))
            start += ["--model", self.model, "--data", data, "--max_image_tokens", str(tokens)]
            own = "--lora_rank 16 --eval_fraction 0"
        flags = f"{own} {training.EVERYONE} {training.ONE_AT_A_TIME} --use_cpu true --bf16 false"
        return [*start, "--output_dir", scratch / "out", *flags.split(), *self.flags["everyone"].split()]


def _rows_of(data):
    """Yield the path, the question without its mark, and the answer of each row."""
    for row in map(json.loads, data.read_text().splitlines()):
        question, answer = (message["content"] for message in row["messages"])
        yield str(data.parent / row["images"][0]), question.replace("<image>", ""), answer


def _written(folder, data, shape):
    (folder / "train.jsonl").write_text("".join(json.dumps(shape(*row)) + "\n" for row in _rows_of(data)))
    return folder / "train.jsonl"


def _for_swift(path, question, answer):
    turns = [{"role": "user", "content": f"<image>{question}"}, {"role": "assistant", "content": f" {answer}"}]
    return {"messages": turns, "images": [path]}


def _for_trl(path, question, answer):
    prompt, completion = [{"role": "user", "content": question}], [{"role": "assistant", "content": answer}]
    return {"prompt": prompt, "completion": completion, "images": [path]}


def model_for_everyone(side):
    """Return a copy of the model in fp32, whose processor gives every contender the same pixels."""
    folder = HOME / "smolvlm"
    shutil.copytree(model_files.fetch(MODEL), folder, dirs_exist_ok=True)
    config = model_files.read_json(folder / "config.json")
    config["text_config"]["torch_dtype"] = config["torch_dtype"] = "float32"
    (folder / "config.json").write_text(json.dumps(config))
    pixels = model_files.read_json(folder / "preprocessor_config.json") | {"size": {"longest_edge": side * TILE_PIXELS}}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    return folder


def first_rows(data, rows, folder):
    """Return a copy of a file's first rows, beside copies of their pictures."""
    lines = data.read_text().splitlines(keepends=True)[:rows]
    for name in (name for line in lines for name in json.loads(line)["images"]):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(data.parent / name, folder / name)
    (folder / "receipts.jsonl").write_text("".join(lines))
    return folder / "receipts.jsonl"


def compare_memory(data, model, folder, counts):
    """Print the peak of an epoch on workbooks of several sizes. With one layer, the model has features as large."""
    config = AutoConfig.from_pretrained(model)
    config.text_config.num_hidden_layers = config.vision_config.num_hidden_layers = 1
    shallow = shutil.copytree(model, folder / "shallow", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForImageTextToText.from_config(config).save_pretrained(shallow)
    rows, contest = list(_rows_of(data)), WithPictures("", shallow, {"everyone": "--num_train_epochs 1.01"})
    for count in counts:
        with xlsxwriter.Workbook(workbook := folder / f"{count}.xlsx") as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["receipt", "answer"])
            for number in range(1, count + 1):
                path, _, answer = rows[number % len(rows)]
                another = io.BytesIO(Path(path).read_bytes() + b"%d" % number)  # which counts as a new picture
                sheet.embed_image(number, 0, path, {"image_data": another})
                sheet.write_string(number, 1, answer)
        peak = training.measure("ours", contest, workbook)["peak_gb"]
        print(f"{count:,} pictures in a workbook of {workbook.stat().st_size / 1e6:.0f} MB: {peak:.2f} GB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL with one picture, one question and one answer in each row")
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--side", type=int, default=1, help="tiles in a picture's longer side")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", nargs="*", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--pictures", nargs="*", type=int, default=(100, 1000), help="to compare our memory on")
    options = parser.parse_args()
    training.install_peers(options.only)
    model = model_for_everyone(options.side)
    contest = WithPictures("two threads of a CPU", model, {"everyone": "--num_train_epochs 3"}, side=options.side)
    with tempfile.TemporaryDirectory() as scratch:
        data = first_rows(options.data, options.rows, Path(scratch))
        if options.only:
            training.compete(contest, [data], options.only, options.rounds)
        if options.pictures:
            compare_memory(data, model, Path(scratch), options.pictures)


if __name__ == "__main__":
    main()
