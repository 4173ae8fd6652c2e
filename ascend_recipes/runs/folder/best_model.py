"""The checkpoint with the best held-out score: naming it, delivering it, and stopping when no better one comes."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ascend_recipes.base import score_names
from ascend_recipes.base.console import count, say
from ascend_recipes.data.samples.samples import Samples
from ascend_recipes.runs.folder import checkpoint
from ascend_recipes.runs.folder.peers import Peers
from ascend_recipes.runs.options.automatic import Chosen
from ascend_recipes.runs.watching.curves import Curves, points_of

ROWS_THAT_TELL = 50  # held out. Among fewer, the best score is mostly luck


def automatic_delivery(flags: Namespace, heldout: Samples) -> dict[str, Chosen]:
    """Choose --load_best_model_at_end, unless it was given, or the run has no scored checkpoints to choose from."""
    can_choose = heldout and "no" not in (flags.save_strategy, flags.eval_strategy)
    if flags.load_best_model_at_end is not None or flags.patience or not can_choose:
        return {}
    rows = len(heldout.rows())
    if rows >= ROWS_THAT_TELL:
        chosen = Chosen(True, f"{rows:,} held-out rows can tell the best checkpoint. The last is kept too")
    else:
        chosen = Chosen(False, f"it takes {ROWS_THAT_TELL} held-out rows to tell the best checkpoint")
    return {"load_best_model_at_end": chosen}


class BestModel(TrainerCallback):
    """Keeps `state.best_model_checkpoint` right. With `patience`, it stops after that many evaluations without gain."""

    def __init__(self, folder: Path, patience: int | None, score: str, peers: Peers) -> None:
        self._folder, self._patience, self._score, self._peers = folder, patience, score, peers

    def update(self, state: TrainerState) -> str | None:
        """Name the best of the first machine's checkpoints in the state, and return it. All ranks must call this."""

        def on_the_first() -> list[Any]:
            if ranked := _best_first(self._folder, state, self._score):
                return [str(ranked[0]), checkpoint.step_of(ranked[0])]
            return [state.best_model_checkpoint, state.best_global_step]

        state.best_model_checkpoint, state.best_global_step = self._peers.from_the_first(on_the_first)
        return state.best_model_checkpoint

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.update(state)
        self._apply_patience(state, control)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Of equal scores, Trainer would save the earlier as the best, and warn of its loss when the run resumes.
        if _ranked_steps(state, self._score)[:1] == [state.global_step]:
            state.best_global_step = state.global_step
        if not control.should_training_stop:
            self._apply_patience(state, control)

    def _apply_patience(self, state: TrainerState, control: TrainerControl) -> None:
        costs = _costs(state, self._score)
        if not costs or not self._patience:
            return
        best = min(costs, key=costs.__getitem__)
        if best == state.global_step and not self._peers.from_the_first((self._folder / f"checkpoint-{best}").exists):
            control.should_save = True  # whatever --save_steps says, since these weights may be the ones delivered
        if sum(step > best for step in costs) >= self._patience:
            evaluations = count(self._patience, "evaluation")
            title = score_names.in_a_sentence(self._score)
            say(f"Stopping early: {evaluations} since step {best} found no better held-out {title}.")
            control.should_training_stop = True


class BestAfterABadEnd(TrainerCallback):
    """Has the run deliver its best checkpoint if it has overfitted or diverged. It must come after `BestModel`.

    Trainer has no event between its last save and its choice of weights, so this decides anew each time. With
    `keeps_the_last`, the user has asked for the last weights, whatever they are like.
    """

    def __init__(self, heldout: Samples, keeps_the_last: bool = False) -> None:
        self._keeps_the_last = keeps_the_last
        self._curves, self._is_requested, self._is_training = Curves.of([], heldout), False, False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._is_requested, self._is_training = args.load_best_model_at_end, True
        self._decide(args, state)  # a run that resumes from its last step has no further event

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._decide(args, state)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if self._is_training:  # a later one is of the weights that were delivered
            self._decide(args, state)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._is_training = False

    def _decide(self, args: TrainingArguments, state: TrainerState) -> None:
        best = state.best_model_checkpoint
        can_go_back = best and checkpoint.step_of(Path(best)) < state.global_step and not self._keeps_the_last
        curves = self._curves.with_history(state.log_history)
        by_loss = score_names.chosen(args.metric_for_best_model) == "loss"
        has_ended_badly = curves.divergence() or (by_loss and curves.has_overfitted())
        args.load_best_model_at_end = self._is_requested or bool(can_go_back and has_ended_badly)


def delivered(args: TrainingArguments, state: TrainerState) -> str | None:
    """Return the name of the checkpoint that was chosen as a run's result, or None if it has its last weights."""
    best = state.best_model_checkpoint
    return Path(best).name if args.load_best_model_at_end and best else None


def announce_delivery(args: TrainingArguments, state: TrainerState, peers: Peers) -> str | None:
    """If a run ends with its best checkpoint's weights in place of its last, say so, and return that checkpoint.

    All ranks must call this. A damaged checkpoint is set aside, and the next best takes its place.
    """
    if not (args.load_best_model_at_end and state.best_model_checkpoint):
        return None
    score = score_names.chosen(args.metric_for_best_model)
    state.best_model_checkpoint = peers.from_the_first(lambda: _best_undamaged(Path(args.output_dir), state, score))
    title = score_names.in_a_sentence(score)
    if state.best_model_checkpoint:
        say(f"Delivering the weights of {state.best_model_checkpoint}, which has the best held-out {title}.")
    else:
        say(f"Delivering the last weights, since no checkpoint with a held-out {title} is whole.")
    return state.best_model_checkpoint


def _best_undamaged(folder: Path, state: TrainerState, score: str) -> str | None:
    """Return the best checkpoint whose files are as they were saved."""
    for path in _best_first(folder, state, score):
        if not checkpoint.set_aside_if_damaged(path):
            return str(path)
    elsewhere = Path(state.best_model_checkpoint)  # as after --resume_from_checkpoint of another folder
    return str(elsewhere) if elsewhere.is_dir() and not checkpoint.damaged_file(elsewhere) else None


def _best_first(folder: Path, state: TrainerState, score: str) -> list[Path]:
    """Return the whole checkpoints that were evaluated, with the best first."""
    whole = {checkpoint.step_of(path): path for path in checkpoint.whole_in(folder)}
    return [whole[step] for step in _ranked_steps(state, score) if step in whole]


def _ranked_steps(state: TrainerState, score: str) -> list[int]:
    """Return the steps that were evaluated, with the best first. Of equal scores, the lower loss wins."""
    costs, losses = _costs(state, score), _costs(state, "loss")
    return sorted(costs, key=lambda step: (costs[step], losses.get(step, 0), step))


def is_last_step_evaluated(state: TrainerState) -> bool:
    evaluated = [entry["step"] for entry in state.log_history if score_names.is_an_evaluation(entry)]
    return bool(state.global_step) and state.global_step in evaluated


def _costs(state: TrainerState, score: str) -> dict[int, float]:
    """Return the score by step, with the sign that makes lower better, and without that of the untrained weights."""
    sign = 1 if score == "loss" else -1
    return {step: sign * value for step, value in points_of(state.log_history, f"eval_{score}") if step}
