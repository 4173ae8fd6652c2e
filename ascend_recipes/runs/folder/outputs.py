"""What a run leaves in its output folder, beside the weights. It needs no torch."""

import json
import math
import textwrap
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from transformers import PreTrainedTokenizerBase, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ascend_recipes.base import score_names
from ascend_recipes.base.commands import quoted, this_recipe_again, tool
from ascend_recipes.base.console import count, say, size
from ascend_recipes.base.fetching.model_files import ModelSource, sample_of_an_adapter
from ascend_recipes.data.files.sources import RUN_MARKER
from ascend_recipes.data.kinds.row_kind import RowKind
from ascend_recipes.data.samples.chat_format import ChatFormat
from ascend_recipes.data.samples.row_files import HELDOUT
from ascend_recipes.data.samples.run_data import Data
from ascend_recipes.data.samples.vocabulary import stop_ids
from ascend_recipes.runs.folder import best_model, checkpoint, resuming, rewards, run_folder
from ascend_recipes.runs.options import stock_flags
from ascend_recipes.runs.options.automatic import Chosen
from ascend_recipes.runs.serving import answer_files, stock_files
from ascend_recipes.runs.watching.curves import Curves
from ascend_recipes.runs.watching.progress import Meter

FORMAT_VERSION = 3  # of summary.json, and of the JSONL files beside it
UNDER_WAY = "under_way.json"  # until there is a summary, the part of it that the tools need for a checkpoint
_START = "start adapter"  # in Trainer's saved state, the hash of its weights as the run began


class Metrics(TrainerCallback):
    """Writes the run's rows when it starts, and a line of `metrics.jsonl` for each logged step.

    `start` is the adapter that the run has just loaded. Its files may be replaced before the summary is written.
    """

    def __init__(self, data: Data, start: str | None = None) -> None:
        self._data, self._start = data, Path(start).expanduser() if start else None
        self._start_weights = sample_of_an_adapter(start) if start else ""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        rewards.set_outdated_scores_aside(state, score_names.chosen(args.metric_for_best_model))
        if self._start and self._start_weights and _START not in state.stateful_callbacks:
            is_known = not state.global_step or _is_older_than_the_run(self._start, args)
            state.stateful_callbacks[_START] = self._start_weights if is_known else ""
        if args.should_save:
            self._data.write_rows(Path(args.output_dir))
            self._write(args, state.log_history, "w")  # a resumed run forgets the steps after its checkpoint

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if args.should_save and score_names.generated_in(state.log_history[-1]):
            self._write(args, state.log_history, "w")  # the scores join the line of their step
        elif args.should_save:
            self._write(args, state.log_history[-1:], "a")

    def _write(self, args: TrainingArguments, entries: list[dict[str, float]], mode: str) -> None:
        # A step's first evaluation is of its own weights, and a second one of those that are delivered.
        scores = {entry["step"]: found for entry in reversed(entries) if (found := _scores_to_write(entry))}
        with Path(args.output_dir, "metrics.jsonl").open(mode, encoding="utf-8") as out:
            for entry in (entry for entry in entries if "loss" in entry):
                line = {"step": entry["step"], **entry, **scores.get(entry["step"], {})}
                print(json.dumps(_with_nulls(line)), file=out)


class UnderWay(TrainerCallback):
    """Writes what lets the tools open a checkpoint before the run has ended. It must come after `Metrics`."""

    def __init__(
        self,
        data: Data,
        model: ModelSource,
        chat_format: ChatFormat,
        settings: Mapping[str, Any],
        facts: dict[str, Any],
    ) -> None:
        self._data, self._model, self._chat_format = data, model, chat_format
        self._settings, self._facts = settings, facts
        self._is_written = False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if args.should_save and not self._is_written:
            self._is_written, folder = True, Path(args.output_dir)
            self._chat_format.tokenizer.save_pretrained(folder)
            described = self._facts | _for_the_tools(args, state, self._data, self._model, self._settings)
            run_folder.write_last(folder / UNDER_WAY, json.dumps(described, indent=2, ensure_ascii=False) + "\n", [])


def _for_the_tools(
    args: TrainingArguments, state: TrainerState, data: Data, model: ModelSource, settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return what the tools need, which may start in another folder, and after the model's files were replaced."""
    honoured = {name: value for name, value in settings.items() if name not in stock_flags.REFUSED}
    return {
        "format_version": format_version_for(settings),
        "base_model": model.describe(),
        "start_adapter": _describe_adapter(settings.get("adapter"), state),
        "training_rows": data.describe_training_rows(),
        "settings": {**honoured, **data.settings, "optim": args.optim},
    }


def _is_older_than_the_run(adapter: Path, args: TrainingArguments) -> bool:
    """Whether an adapter's file is untouched since the run began, for a checkpoint that has not recorded its hash."""
    marker = resuming.resumed_folder(args) / RUN_MARKER
    return marker.is_file() and (adapter / "adapter_model.safetensors").stat().st_ctime <= marker.stat().st_mtime


def _scores_to_write(entry: dict[str, float]) -> dict[str, float]:
    scores = {f"eval_{name}": value for name, value in score_names.generated_in(entry).items()}
    earlier = [f"{rewards.EARLIER}eval_{name}" for name in score_names.TITLES]
    return scores | {name: entry[name] for name in earlier if name in entry}


def _with_nulls(figures: dict[str, float]) -> dict[str, Any]:
    """Return the figures with None for each that is not a number, which JSON can't hold."""
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}


def save_model_files(
    args: TrainingArguments, model: ModelSource, tokenizer: PreTrainedTokenizerBase, generation: dict[str, Any]
) -> None:
    """Write what makes the saved weights usable: the tokenizer, the `generation` config and the base model's name."""
    folder = Path(args.output_dir)
    tokenizer.save_pretrained(folder)
    generation = {**generation, "eos_token_id": stop_ids(tokenizer)}
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2), encoding="utf-8")
    if not model.is_local:
        _name_base_model(folder, model.name)


def format_version_for(settings: Mapping[str, Any]) -> int:
    """Return the lowest version that holds a run with these settings. An earlier reader would overlook them."""
    if settings.get("max_image_tokens"):
        return 3
    return 2 if settings.get("yarn_factor") else 1


def write_summary(
    args: TrainingArguments,
    state: TrainerState,
    meter: Meter,
    data: Data,
    model: ModelSource,
    chat_format: ChatFormat,
    settings: Mapping[str, Any],
    facts: dict[str, Any],
    chosen: Mapping[str, Chosen],
) -> None:
    """Write `loss.png` and `summary.json`, and say how the run went. Call it last: it marks the run as finished.

    `settings` are the flags as they were used, `chosen` those of them that chose themselves, and `facts` the entries
    that depend on the framework.
    """
    folder, history, base = Path(args.output_dir), state.log_history, model.folder()
    kind = data.train.kind
    evaluations = [_evaluation(entry, kind) for entry in history if score_names.is_an_evaluation(entry)]
    score = score_names.chosen(args.metric_for_best_model)
    curves = Curves.of(history, data.heldout)
    summary = {
        "format_version": format_version_for(settings),
        **facts,
        "world_size": args.world_size,
        "steps": state.global_step,
        **meter.counts,
        "train_seconds": meter.seconds,
        "tokens_per_second": meter.counts["tokens"] / meter.seconds,
        "eval_loss_before": evaluations[0].get("loss") if evaluations else None,
        "eval_loss_after": evaluations[-1].get("loss") if evaluations else None,
        "evaluations": evaluations,
        "reward_changed_at": rewards.changes_in(history),
        "best_checkpoint": Path(state.best_model_checkpoint).name if state.best_model_checkpoint else None,
        "delivered_checkpoint": best_model.delivered(args, state),
        "overfitted": curves.has_overfitted(),
        "undertrained": bool(curves.recent_fall()),
        "automatic_settings": {name: asdict(one) for name, one in chosen.items()},
        **_for_the_tools(args, state, data, model, settings),
    }
    steps, shown = [entry for entry in history if "loss" in entry], kind.own_score if score == "loss" else score
    rewards.plot(folder / "rewards.png", steps, evaluations, kind.plots, summary["reward_changed_at"])
    _plot(folder / "loss.png", steps, [entry for entry in evaluations if "loss" in entry], shown)
    stock_files.write_for_a_run(folder, chat_format, summary, base)
    answer_files.write(folder, data.answer_set)
    written = [path for path in folder.iterdir() if path.is_file()]
    run_folder.write_last(folder / "summary.json", json.dumps(summary, indent=2, ensure_ascii=False) + "\n", written)
    (folder / UNDER_WAY).unlink(missing_ok=True)
    _say_result(summary, shown)
    for advice in curves.advice(args.load_best_model_at_end, state.best_model_checkpoint, by_loss=score == "loss"):
        say(advice)
    if fall := curves.recent_fall():
        _say_undertrained(args, *fall)


def _say_undertrained(args: TrainingArguments, at_half: float, at_the_end: float) -> None:
    can_go_on = any(map(checkpoint.can_be_resumed, checkpoint.whole_in(Path(args.output_dir))))
    elsewhere = [] if can_go_on else ["--output_dir", f"{Path(args.output_dir)}-longer"]
    if args.max_steps > 0:
        command = this_recipe_again("--max_steps", 2 * args.max_steps, *elsewhere)
    else:
        command = this_recipe_again("--num_train_epochs", f"{2 * args.num_train_epochs:g}", *elsewhere)
    say(
        f"The model is undertrained: in the run's second half, the held-out loss still fell from {at_half:.3f} to "
        f"{at_the_end:.3f}. {'To go on' if can_go_on else 'To train anew, for longer'}: {command}"
    )


def _evaluation(entry: dict[str, float], kind: RowKind) -> dict[str, Any]:
    loss = {"loss": entry["eval_loss"]} if "eval_loss" in entry else {}
    scores = score_names.generated_in(entry) | rewards.heldout(entry, kind.plots)
    return {"step": entry["step"], **loss, **_with_nulls(scores)}


def _describe_adapter(name: str | None, state: TrainerState) -> dict[str, str] | None:
    """Return the start's folder, and the hash that its weights had as the run began, which is "" if not known."""
    if not name:
        return None
    folder = Path(name).expanduser().resolve()
    return {"folder": str(folder), "weights": state.stateful_callbacks.get(_START, sample_of_an_adapter(folder))}


def _say_result(summary: dict[str, Any], score: str) -> None:
    say(
        f"\nTrained on {summary['tokens']:,} tokens, of which {summary['computed_tokens']:,} were computed, in "
        f"{summary['train_seconds']:,.0f} s: {summary['tokens_per_second']:,.0f} tokens/s, peak memory "
        f"{size(summary['peak_memory_bytes'])}."
    )
    if "generated_tokens" in summary:
        seconds = summary["generating_seconds"]
        say(f"Of that time, generating and rewarding {summary['generated_tokens']:,} tokens took {seconds:,.0f} s.")
    if not summary["computed_tokens"]:
        say("Nothing was learnt: no group of answers gave anything to train on. Read some in rollouts.jsonl.")
    if summary["eval_loss_before"] is not None:
        before, after = summary["eval_loss_before"], summary["eval_loss_after"]
        say(f"Held-out loss: {before:.4f} before, {after:.4f} after.")
    if score != "loss":
        _say_score(summary, score)
    if skipped := summary.get("skipped_steps"):
        say(f"Skipped {count(skipped, 'step')} whose loss or gradient was not a number.")


def _say_score(summary: dict[str, Any], score: str) -> None:
    """Say how a held-out score moved: since the start or, if the way of scoring has changed, since then."""
    evaluations = [entry for entry in summary["evaluations"] if score in entry]
    measured = [entry for entry in evaluations if entry[score] is not None]
    if not measured:
        return
    first, last, best = measured[0], evaluations[-1], max(measured, key=lambda entry: entry[score])
    first_value, last_value, highest = (score_names.shown(score, one[score]) or "none" for one in (first, last, best))
    since = f"at step {first['step']}" if first["step"] else "before"
    if summary["reward_changed_at"]:
        since += " (the first since the reward's code changed)"
    has_peaked = last[score] is None or best[score] > last[score]
    peak = f" It was highest, {highest}, at step {best['step']}." if has_peaked else ""
    say(f"Held-out {score_names.in_a_sentence(score)}: {first_value} {since}, {last_value} after.{peak}")


def say_where(folder: str) -> None:
    """List the output folder, and name the next command."""
    names = sorted(f"{path.name}/" if path.is_dir() else path.name for path in Path(folder).iterdir())
    listing = textwrap.fill("  ".join(names), 100, break_on_hyphens=False)
    say(f"\nThe files are in {folder}:\n{textwrap.indent(listing, '  ')}")
    heldout = Path(folder, HELDOUT)
    new_rows = [] if heldout.is_file() and heldout.stat().st_size else ["--data NEW_ROWS"]
    say(f"To see whether it helped: {tool('evaluate', quoted(folder), *new_rows)}")


def _name_base_model(folder: Path, model: str) -> None:
    """Put the hub id into a saved adapter's files: it works on any machine, unlike the cache's path.

    Given the id earlier, PEFT would ask the hub at each save.
    """
    path = folder / "adapter_config.json"
    if path.exists():
        config = json.loads(path.read_bytes())
        path.write_text(json.dumps(config | {"base_model_name_or_path": model}, indent=2), encoding="utf-8")
        if (card := folder / "README.md").exists():  # PEFT's
            text = card.read_text(encoding="utf-8")
            card.write_text(text.replace(config["base_model_name_or_path"] or model, model), encoding="utf-8")


def _plot(path: Path, steps: list[dict[str, float]], evaluations: list[dict[str, float]], score: str) -> None:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Step", ylabel="Loss")
    for points, label, style in ((steps, "Training", ".-"), (evaluations, "Held out", "o-")):
        if points:
            axes.plot([point["step"] for point in points], [point["loss"] for point in points], style, label=label)
    lines = list(axes.lines)
    if score != "loss" and (points := [point for point in evaluations if score in point]):
        beside, title = axes.twinx(), score_names.TITLES[score]
        steps_and_scores = [point["step"] for point in points], [point[score] for point in points]
        lines += beside.plot(*steps_and_scores, "s--", color="C2", label=f"{title}, held out")
        beside.set(ylabel=title, ylim=(0, 105 if score == "chrf" else 1.05))
    if lines:
        figure.legend(handles=lines, loc="outside upper center", ncols=len(lines), frameon=False)
    axes.locator_params(axis="x", integer=True)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)
