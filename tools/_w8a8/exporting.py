"""What `export_w8a8.py` does: write the 8-bit weights, and keep them unless they are clearly worse than the merge."""

import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from ascend_recipes.answers.judging.eval_set import EvalSet
from ascend_recipes.answers.judging.scores import Scores
from ascend_recipes.base.commands import quoted, tool
from ascend_recipes.base.console import UserError, say, size, some
from ascend_recipes.base.fetching.model_checks import W8A8_DESCRIPTION
from ascend_recipes.base.score_names import TITLES
from ascend_recipes.models import preparing
from ascend_recipes.models.families.known import KNOWN, family_of
from ascend_recipes.models.run_models import Models
from ascend_recipes.runs.results import opening, result_folder
from ascend_recipes.runs.results.finished_run import FinishedRun
from ascend_recipes.runs.serving import stock_files

from _evaluating import evaluation, rows
from _evaluating.before import Before
from _exporting import merging, weight_files
from _exporting.tuned import TunedWeights
from _w8a8 import rounding, simulation, verdict

FIGURES = "w8a8.json"


def export(options: Namespace) -> None:
    run, out = opening.open_run(options), options.out.expanduser().resolve()
    result_folder.require_empty(out)
    run.refuse_pictures("the 8-bit export")
    targets = _targets_of(run, options.run)
    eval_set = EvalSet(
        rows.read(run, None, options).samples, run.training_rows_fact("labels", {}), run.kind.model_answers
    )
    models = Models(run, options, int(eval_set.samples.column("length").max()))
    models.cards_needed()  # which refuses a model that this machine can't run, before anything is written
    weights = TunedWeights(run)
    eight_bit = rounding.EightBitWeights(weights, targets)

    with result_folder.draft(out, eight_bit.bytes + 2**25) as draft:
        merging.carry_over(run, weights, draft)
        weight_files.write(draft, eight_bit)
        stock_files.write(draft / W8A8_DESCRIPTION, eight_bit.description)
        found = _measure(run, models, eval_set, targets, draft, options)
        print(f"\n{verdict.table(found)}", flush=True)
        if worse := found["clearly_worse"]:
            raise UserError(
                f"In 8 bits the model is clearly worse ({some(TITLES[name].lower() for name in worse)}), so nothing "
                f"was kept. Serve it in 16 bits: {tool('merge', quoted(options.run), 'my-model')}"
            )
        stock_files.write(draft / FIGURES, found)
        merging.add_the_files_for_serving(run, weights, draft, out.name, w8a8_bytes=eight_bit.bytes)
    serve = shlex.quote(str(out / "serve.sh"))
    say(f"The model is in {out}, and takes {size(eight_bit.bytes)}. To serve it with vllm-ascend: bash {serve}")
    say(f"The 8 bits were simulated. To check the server: {tool('evaluate', quoted(options.run), '--endpoint URL')}")


def _targets_of(run: FinishedRun, as_typed: str) -> list[str]:
    """Return the weights to quantise. Refuse a family of which we don't know how the server names them."""
    weightless = preparing.without_weights(str(run.config_folder()), run.base_tokenizer(), 1)
    if family_of(weightless.config) not in KNOWN:
        raise UserError(
            f"The 8-bit export does not know {weightless.config.model_type} models. Serve this one in 16 bits: "
            f"{tool('merge', quoted(as_typed), 'my-model')}"
        )
    return rounding.targets_in(weightless)


def _measure(
    run: FinishedRun, models: Models, eval_set: EvalSet, targets: list[str], folder: Path, options: Namespace
) -> dict[str, Any]:
    """Have the tuned model answer the rows, and then the same model with the 8-bit weights in `folder`."""
    answering = evaluation.answering_for(run, Before("none"), eval_set, options, earlier={})
    merged = answering.results(models, "Merged", tuned=True)
    simulation.use_the_files(models.model, targets, folder)
    eight_bit = answering.results(models, "8 bits", tuned=True)
    return verdict.figures(eval_set, Scores(eval_set, merged), Scores(eval_set, eight_bit))
