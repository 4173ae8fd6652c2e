"""What `export_gguf.py` does: refuse what llama.cpp would misread, and write `model.gguf` and `Modelfile`."""

import re
import shlex
from argparse import Namespace
from pathlib import Path

import gguf

from common.base.console import say, size
from common.serving import template

from _exporting.tuned import TunedWeights
from _gguf import architecture, modelfile, tensors, vocabulary
from _shared import finished_run, result_folder


def export(options: Namespace) -> None:
    run, out = finished_run.open_result(options.run, options, or_any_model=True), options.out.expanduser().resolve()
    result_folder.require_empty(out)
    config, tokenizer, chat_settings = run.config(), run.tokenizer(), run.chat_settings
    architecture.require_supported(config)
    vocabulary.require_supported(tokenizer)
    sampling = modelfile.sampling_defaults(run.config_folder())
    if chat_settings.answers_with_a_label:
        sampling["temperature"] = 0
    for_ollama = modelfile.text(tokenizer, chat_settings, chat_settings.context_length(config), sampling)

    weights = TunedWeights(run)
    planned = tensors.plan(weights, config, options.dtype)
    with result_folder.draft(out, sum(one.bytes for one in planned) + 2**25) as draft:
        writer = gguf.GGUFWriter(None, config.model_type)
        writer.add_name(out.name)
        architecture.describe(writer, config, weights.rows)
        vocabulary.describe(writer, tokenizer, weights.rows)
        if chat_template := template.as_trained(tokenizer, chat_settings):
            writer.add_chat_template(chat_template)
        _describe_sampling(writer, sampling)
        tensors.write(writer, draft / "model.gguf", planned, options.dtype)
        (draft / "Modelfile").write_text(for_ollama, encoding="utf-8", newline="\n")
    _say_how_to_run(out, chat_settings.context_length(config))


def _describe_sampling(writer: gguf.GGUFWriter, sampling: dict[str, float]) -> None:
    adders = {"temperature": writer.add_sampling_temp, "top_p": writer.add_sampling_top_p}
    for name, value in sampling.items():
        if name == "top_k":
            writer.add_sampling_top_k(int(value))
        else:
            adders[name](float(value))


def _say_how_to_run(out: Path, context_length: int) -> None:
    model = out / "model.gguf"
    name = re.sub(r"[^a-z0-9._-]+", "-", out.name.lower()).strip("-._")[:60] or "my-model"  # what Ollama allows
    say(f"Wrote {model} ({size(model.stat().st_size)}), and its Modelfile.")
    say(f"For llama.cpp: llama-server -m {shlex.quote(str(model))} -c {context_length}\nFor Ollama:")
    print(f"ollama create {name} -f {shlex.quote(str(out / 'Modelfile'))}\nollama run {name}", flush=True)
