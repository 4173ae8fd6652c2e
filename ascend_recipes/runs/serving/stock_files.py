"""Editing a model's own files, so that any program that loads the folder asks it as the run did."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from ascend_recipes.base.fetching.model_files import makers_template, read_json
from ascend_recipes.data.pictures import formats
from ascend_recipes.data.pictures.formats import PictureFormat
from ascend_recipes.data.samples.chat_format import ChatFormat
from ascend_recipes.runs.serving import template
from ascend_recipes.runs.serving.chat_settings import ChatSettings

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p")
_MAKERS = "makers_sampling"  # kept beside a classifier's settings, for a run that starts from it and is none


def write_for_a_run(folder: Path, chat_format: ChatFormat, summary: dict[str, Any], base: Path) -> None:
    """Edit the files of a run's own folder, which holds a tokenizer, and an adapter or a whole model."""
    for path in base.glob("*processor_config.json") if formats.of(chat_format.tokenizer) else ():
        shutil.copyfile(path, folder / path.name)
    carry_the_run(folder, chat_format, ChatSettings.of(summary))
    saved, makers = read_json(folder / "config.json"), read_json(base / "config.json")
    if saved and saved["model_type"] == makers["model_type"]:
        makers.pop("auto_map", None)  # it names Python files that the folder lacks
        write(folder / "config.json", makers | saved)
    add_the_keys_of_transformers_4(folder)


def carry_the_run(folder: Path, chat_format: ChatFormat, chat_settings: ChatSettings) -> None:
    """Put the run's prompt into each copy of the chat template, and its decoding into the generation config.

    They replace those of an earlier run, whose merged model was this one's base.
    """
    write(folder / "generation_config.json", as_judged(folder, chat_settings))
    if picture_format := formats.of(chat_format.tokenizer):
        _limit_the_pictures(folder, picture_format)
    defaults = template.defaults(chat_format, chat_settings)

    def with_defaults(source: str) -> str:
        return defaults + makers_template(source)

    for path in [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")]:
        path.write_bytes(with_defaults(path.read_bytes().decode()).encode())
    for path in (folder / "tokenizer_config.json", folder / "chat_template.json"):
        contents = read_json(path)
        if isinstance(held := contents.get("chat_template"), str):
            write(path, contents | {"chat_template": with_defaults(held)})
        elif held:  # several, each with a name
            named = [one | {"template": with_defaults(one["template"])} for one in held]
            write(path, contents | {"chat_template": named})


def _limit_the_pictures(folder: Path, picture_format: PictureFormat) -> None:
    """Write the run's size of a picture into the processor's files. The maker's allows ten times the tokens."""
    limit = {"size": picture_format.settings["size"]}
    limit |= {"do_image_splitting": True} if picture_format.tile_tokens else picture_format.areas
    if saved := read_json(folder / "preprocessor_config.json"):
        write(folder / "preprocessor_config.json", saved | limit)
    if "image_processor" in (saved := read_json(folder / "processor_config.json")):  # as transformers 5 saves it
        write(folder / "processor_config.json", saved | {"image_processor": saved["image_processor"] | limit})


def as_judged(folder: Path, chat_settings: ChatSettings) -> dict[str, Any]:
    """Return the folder's generation config, without a penalty for repeats, and without sampling for a classifier."""
    config, sampling = read_json(folder / "generation_config.json"), makers_sampling(folder)
    others = {name: value for name, value in config.items() if name not in (*_SAMPLING, _MAKERS)}
    if "repetition_penalty" in others:
        others["repetition_penalty"] = 1.0
    if not chat_settings.answers_with_a_label:
        return others | sampling
    others.pop("_from_model_config", None)  # with it, transformers 4 may rebuild these settings from config.json
    # transformers goes by the first, and vLLM and llama.cpp by the second.
    return others | {"do_sample": False, "temperature": 0.0, _MAKERS: sampling}


def makers_sampling(folder: Path) -> dict[str, Any]:
    """Return the entries of the folder's generation config with which the model's maker samples."""
    config = read_json(folder / "generation_config.json")
    return config.get(_MAKERS, {name: config[name] for name in _SAMPLING if name in config})


def add_the_keys_of_transformers_4(folder: Path) -> None:
    """Make the files that transformers 5 has saved mean the same to version 4, which many servers have."""
    config = read_json(folder / "config.json")
    if "rope_parameters" in config:
        write(folder / "config.json", config | _config_keys(folder, config))
    saved = read_json(folder / "tokenizer_config.json")
    if "backend" not in saved:  # which only version 5 writes
        return
    if isinstance(saved.get("extra_special_tokens"), list):  # version 4 wants a mapping under that name
        saved["additional_special_tokens"] = saved.pop("extra_special_tokens")
    if saved.get("tokenizer_class") == "TokenizersBackend":
        saved["tokenizer_class"] = "PreTrainedTokenizerFast"
    if (folder / "chat_template.jinja").is_file():
        saved["chat_template"] = (folder / "chat_template.jinja").read_bytes().decode()
    write(folder / "tokenizer_config.json", saved)


def _config_keys(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that version 5 has renamed or moved, under their earlier names."""
    keys: dict[str, Any] = {"torch_dtype": config["dtype"]} if "dtype" in config else {}
    renamed = AutoConfig.from_pretrained(folder, trust_remote_code=False).attribute_map
    if renamed.get("num_experts") == "num_local_experts" and "num_local_experts" in config:
        keys["num_experts"] = config["num_local_experts"]
    rope = dict(config["rope_parameters"] or {})
    if "rope_theta" in rope:  # and not one set of parameters for each kind of layer
        keys |= {name: rope.pop(name) for name in ("rope_theta", "partial_rotary_factor") if name in rope}
        keys["rope_scaling"] = None if rope in ({}, {"rope_type": "default"}) else rope
    return keys


def write(path: Path, contents: dict[str, Any]) -> None:
    """Write a JSON file, unless it says that already. A maker's file then stays as it is, byte for byte."""
    if contents != read_json(path):
        path.write_text(json.dumps(contents, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
