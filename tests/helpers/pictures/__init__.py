"""Tiny models with a vision tower, rows with pictures, and what stock transformers' own processors make of them."""

import json
import random
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from peft import get_peft_model_state_dict
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer

from tests.helpers import proof, support, tiny
from tests.helpers.reference import with_lora

RECIPE = support.ROOT / "recipes/qwen3-vl-4b-lora"
QWEN = ("qwen3_vl", "qwen2_5_vl", "qwen3_5")
FAMILIES = (*QWEN, "idefics3")
MOST_TOKENS = 20  # of a picture. The tiny SmolVLM then has two tiles in a side
IN_THE_TEXT_MODEL = r"model\.(language_model|text_model)\.layers\..*(proj|proj_[a-z]+)"

_QWENS_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_SMOLVLMS_TOKENS = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"]
_SMOLVLMS_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "initializer_range": 0.1}
_WITH_A_TABLE_OF_POSITIONS = _TOWER | {"patch_size": 16, "num_position_embeddings": 36}
_ROPE = {"rope_type": "default", "rope_theta": 100.0}  # so low that all three axes turn noticeably
# For each family: its chat template, its processor, its text model and its tower.
_SHAPES = {
    "qwen3_vl": (
        "qwen3_vl",
        "Qwen3VLProcessor",
        {"rope_parameters": _ROPE | {"mrope_interleaved": True, "mrope_section": [4, 2, 2]}},
        _WITH_A_TABLE_OF_POSITIONS | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        "Qwen2_5_VLProcessor",
        {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}},
        _TOWER | {"patch_size": 14, "window_size": 56, "fullatt_block_indexes": [1]},
    ),
    "qwen3_5": (
        "qwen3_5_nothink",
        "Qwen3VLProcessor",
        tiny.LINEAR_ATTENTION
        | {"rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}}
        | {"layer_types": ["linear_attention", "full_attention", "full_attention"]},
        _WITH_A_TABLE_OF_POSITIONS,
    ),
    "idefics3": (
        "smolvlm",
        "Idefics3Processor",
        {"model_type": "llama", "pad_token_id": None},
        {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
        | {"image_size": 64, "patch_size": 16},
    ),
}


def _tokenizer(family):
    if family in QWEN:
        made = tiny.tokenizer(_SHAPES[family][0])
        made.add_special_tokens({"extra_special_tokens": _QWENS_TOKENS}, replace_extra_special_tokens=False)
        return made
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tiny.trained_bpe()),
        eos_token="<end_of_utterance>",
        extra_special_tokens=_SMOLVLMS_TOKENS,
    )
    made.chat_template = (tiny.TEMPLATES / "smolvlm.jinja").read_text(encoding="utf-8")
    return made


def save_model(folder, family="qwen3_vl"):
    """With the maker's own limits on a picture's size, which are far above what a test takes."""
    _, processor_class, text, tower = _SHAPES[family]
    made = _tokenizer(family)
    made.save_pretrained(folder)
    text = tiny.SIZES | tiny.IN_WHOLE_BLOCKS | text
    text |= {"vocab_size": tiny.VOCABULARY, "bos_token_id": None, "eos_token_id": made.eos_token_id}
    if family in QWEN:
        names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
        own = dict(zip(names, made.convert_tokens_to_ids(_QWENS_TOKENS), strict=True))
        tower = tower | {"out_hidden_size": text["hidden_size"]}
        pixels = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": tower["patch_size"]}
        pixels |= {"min_pixels": 3136, "max_pixels": 12_845_056} if family == "qwen2_5_vl" else {}
        pixels |= {} if family == "qwen2_5_vl" else {"size": {"shortest_edge": 4096, "longest_edge": 16_777_216}}
    else:
        own = {"image_token_id": made.convert_tokens_to_ids("<image>"), "scale_factor": 2, "pad_token_id": None}
        pixels = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 256}}
        pixels |= {"max_image_size": {"longest_edge": 64}}
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels | {"processor_class": processor_class}))
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, **own)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):  # as in `tiny.save_published`
            weight.data.fill_(-4)
    model.save_pretrained(folder)
    return folder


def noise(seed, size=(160, 96)):
    """A picture of coloured patches, unlike that of any other seed."""
    colours = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.NEAREST)


def save(path, seed, size=(160, 96)):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise(seed, size).save(path)
    return path


def row(images, *texts):
    """In the shape of LLaMA-Factory and ms-swift."""
    return support.chat(*texts) | ({"images": images} if images else {})


def six_rows(folder):
    """Pictures of one size behind one prompt, two questions on one page, several in a row, later turns, and text."""
    sizes = {"a": (160, 96), "b": (160, 96), "tall": (70, 300), "large": (900, 700)}
    for seed, (name, size) in enumerate(sizes.items()):
        save(folder / f"{name}.png", seed, size)
    rows = [
        row(["a.png"], "where is <image>my order", "the parcel is late"),
        row(["b.png"], "where is <image>my order", "the parcel is late"),
        row(["a.png"], "where is <image>my refund", "thanks 订单"),
        row(["tall.png", "large.png"], "<image>late<image>order", "café 007", "thanks", "my account"),
        row(["b.png", "tall.png"], "<image>account", "退款", "the <image>", "late late"),
        row([], "where is my account", "the order is the refund"),
    ]
    return support.write_jsonl(folder / "six.jsonl", rows)


def task_rows(folder, count, answer=lambda rng: support.sentence(rng, 4)):
    """Each has a picture of its own, and all ask the same."""
    rng = random.Random(0)
    names = [save(folder / f"scans/{number}.png", number).relative_to(folder) for number in range(count)]
    return [{"image": str(name), "question": "where is my order", "answer": answer(rng)} for name in names]


class Stock:
    """A model's own processor. With `most_tokens`, its pictures are limited by hand, and else as its files say."""

    def __init__(self, folder, most_tokens=None):
        family = json.loads((folder / "config.json").read_text())["model_type"]
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        pixels = AutoImageProcessor.from_pretrained(folder, backend="pil")
        if most_tokens and family in QWEN:
            pixels.size["longest_edge"] = most_tokens * (2 * pixels.patch_size) ** 2
        elif most_tokens:
            pixels.size["longest_edge"] = {MOST_TOKENS: 128}[most_tokens]
        kind = getattr(transformers, _SHAPES[family][1])
        more = {"video_processor": None} if family in QWEN else {"image_seq_len": 4}
        with mock.patch.object(kind, "check_argument_for_proper_class"):  # one for films would need torchvision
            self.processor = kind(image_processor=pixels, tokenizer=self.tokenizer, **more)

    def prompt(self, messages, images, answer=""):
        """Return the inputs for messages with <image> marks, and for an answer behind them."""
        turns = [message | {"content": _parts(message["content"])} for message in messages]
        text = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        shown = [Image.open(path) for path in images[: sum(one["content"].count("<image>") for one in messages)]]
        if answer:
            space = " " if text.endswith(":") else ""  # as SmolVLM's template has it
            text += space + answer + self.tokenizer.eos_token
        return self.processor(text=[text], images=[shown] if shown else None, return_tensors="pt")

    def loss(self, model, rows):
        """The mean over all answers' tokens, of a file as `row` writes it."""
        total = tokens = 0
        for record in support.read_jsonl(rows):
            messages, images = record["messages"], [rows.parent / name for name in record.get("images", ())]
            for turn in range(1, len(messages), 2):
                inputs = self.prompt(messages[:turn], images, messages[turn]["content"])
                labels = inputs["input_ids"].clone()
                labels[:, : self.prompt(messages[:turn], images)["input_ids"].shape[1]] = -100
                count = int((labels != -100).sum())
                total, tokens = total + count * model(**inputs, labels=labels, use_cache=False).loss, tokens + count
        return total / tokens

    def answer(self, model, question, images, most=6):
        inputs = self.prompt(support.chat(question)["messages"], images)
        written = model.generate(**inputs, max_new_tokens=most, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        text = self.tokenizer.decode(written).removesuffix(self.tokenizer.eos_token)
        return text.rpartition("</think>")[2].strip()


def _parts(text):
    first, *others = text.split("<image>")
    parts = [{"type": "text", "text": first}]
    for following in others:
        parts += [{"type": "image"}, {"type": "text", "text": following}]
    return [part for part in parts if part.get("text") != ""]


def first_step(model: Path, rows: Path, folder: Path, **loading):
    """As `proof.FirstStep.of`, on rows with pictures."""
    stock = with_lora(proof.stock_model(model, **loading), IN_THE_TEXT_MODEL)
    stock.save_pretrained(folder / "start")
    loss = Stock(model, MOST_TOKENS).loss(stock.train(), rows)
    loss.backward()
    found = {name: weight.grad for name, weight in stock.named_parameters() if weight.requires_grad}
    return proof.FirstStep(model, rows, folder / "start", loss.item(), get_peft_model_state_dict(stock, found))


def train(model, rows, output, *flags):
    return support.train(model, rows, output, "--max_image_tokens", MOST_TOKENS, *flags, recipe=RECIPE)
