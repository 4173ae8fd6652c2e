"""What `export_gguf.py` does: refuse what llama.cpp would misread, and write `model.gguf` and `Modelfile`."""

import re
import shlex
from argparse import Namespace
from pathlib import Path

import gguf

from ascend_recipes.base.console import say, size
from ascend_recipes.runs.results import opening, result_folder
from ascend_recipes.runs.results.finished_run import FinishedRun
from ascend_recipes.runs.serving import answer_files, template
from common.tokenization.encoder import Tokenization

from _exporting import parity
from _exporting.tuned import TunedWeights
from _gguf import architecture, modelfile, tensors, vocabulary

_MAY_BE_NOISE = 0.5  # of the update's effect, in 8 bits. Those disturb the base's own weights too, as the user expects


def export(options: Namespace) -> None:
    run, out = opening.open_result(options.run, options, or_any_model=True), options.out.expanduser().resolve()
    result_folder.require_empty(out)
    run.refuse_pictures("our GGUF file")
    config, tokenizer, chat_settings = run.config(), run.tokenizer(), run.chat_settings
    architecture.require_supported(config)
    vocabulary.require_supported(tokenizer)
    sampling = modelfile.sampling_defaults(run.config_folder(), chat_settings)
    for_ollama = modelfile.text(tokenizer, chat_settings, chat_settings.context_length(config), sampling)

    weights = TunedWeights(run)
    wanted = "f16" if options.dtype == "auto" else options.dtype
    with result_folder.draft(out, _bytes_of(tensors.plan(weights, config, wanted))) as draft:
        dtype = _keeping_the_update(run, weights, wanted, options.dtype != "auto", draft)
        planned = tensors.plan(weights, config, dtype)
        result_folder.require_room(out, _bytes_of(planned))
        writer = gguf.GGUFWriter(None, config.model_type)
        writer.add_name(out.name)
        architecture.describe(writer, config, weights.rows)
        vocabulary.describe(writer, tokenizer, weights.rows)
        if chat_template := template.as_trained(Tokenization(tokenizer), chat_settings):
            writer.add_chat_template(chat_template)
        _describe_sampling(writer, sampling)
        tensors.write(writer, draft / "model.gguf", planned, dtype)
        (draft / "Modelfile").write_text(for_ollama, encoding="utf-8", newline="\n")
        answer_files.write(draft, run.answer_set)
    _say_how_to_run(out, chat_settings.context_length(config))


def _bytes_of(planned: list[tensors.Planned]) -> int:
    return sum(one.bytes for one in planned) + 2**25


def _keeping_the_update(run: FinishedRun, weights: TunedWeights, dtype: str, is_named: bool, scratch: Path) -> str:
    """Return `dtype`, or f32 if it would lose the run's update. One that the user named is then refused."""
    is_exact = dtype == "f32" or (dtype == "f16" and not run.is_adapter and weights.dtype.itemsize == 2)
    if is_exact or not (run.is_adapter or run.base_weights):
        return dtype
    say("Checking that the update survives the rounding.")
    reference = parity.Reference(run, weights, scratch, is_rounded=True)
    found = reference.compare_with_rounded(lambda weight: tensors.rounded(weight, dtype))
    if not (found.loses_the_update(_MAY_BE_NOISE) if dtype == "q8_0" else found.loses_the_update()):
        return dtype
    if is_named:
        raise found.refusal(dtype, "Leave out --dtype, and the export takes as many digits as it needs.")
    say(f"Rounding to {dtype} would lose much of this small update, so the file is in f32.")
    return "f32"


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
