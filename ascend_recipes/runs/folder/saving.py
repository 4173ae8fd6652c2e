"""The checkpoints that a run saves: marking each as whole, and removing or thinning out the older ones."""

import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ascend_recipes.runs.folder import checkpoint, staging
from ascend_recipes.runs.folder.best_model import BestModel
from ascend_recipes.runs.folder.disk import SaveOptions
from ascend_recipes.runs.folder.identity import EDITS, RunIdentity, refuse_changes
from ascend_recipes.runs.folder.machines import Machines
from ascend_recipes.runs.folder.resuming import Resumed

_TOKENIZER_FILES = ("tokenizer*", "vocab.json", "merges.txt", "*.jinja")


class Checkpoints(TrainerCallback):
    """Marks each checkpoint as whole once every rank has written its part, and only then removes old ones."""

    def __init__(
        self, options: SaveOptions, identity: RunIdentity, best: BestModel, machines: Machines, resumed: Resumed | None
    ) -> None:
        self._options, self._identity, self._best = options, identity, best
        self._machines, self._resumed = machines, resumed
        self._further_settings = identity.further_settings
        self._is_staged = resumed is not None

    def record_edits(self, edits: dict[str, Any]) -> None:
        """Have each checkpoint record what the script has changed. Refuse to resume one that has other edits."""
        self._further_settings = self._identity.further_settings | {EDITS: edits}
        if self._resumed:
            earlier = self._resumed.marker.get("further_settings", {}).get(EDITS, edits)
            changed = [name for name in earlier | edits if earlier.get(name) != edits.get(name)]
            refuse_changes(self._resumed.path, changed)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # Only now have the weights come, perhaps from another hub than the config did.
        self._run, self._base = self._identity.describe(), self._identity.model.folder()
        args.save_total_limit = None  # Trainer would remove an old checkpoint before the new one is whole
        self._machines.peers.wait_for_everyone()  # every rank has read its part of the checkpoint
        if args.should_save:
            (self._machines.folder / "summary.json").unlink(missing_ok=True)  # the run is unfinished again
        self._machines.set_aside_all_but(state.global_step)

    def _clear_what_was_staged(self, *_: Any, **__: Any) -> None:
        if self._is_staged:  # Trainer reads the random states only as the first step begins
            self._is_staged = False
            self._machines.peers.wait_for_everyone()
            staging.clear(self._machines)

    on_step_end = on_train_end = _clear_what_was_staged

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        machines, options = self._machines, self._options
        saved = machines.folder / f"checkpoint-{state.global_step}"
        machines.peers.wait_for_everyone()  # each rank writes its own part
        elsewhere = machines.collect(saved)
        if args.should_save:
            if (saved / "config.json").exists():  # a whole model, which a tokenizer makes fit to be a --model
                self._copy_tokenizer(saved)
            limit = "" if options.keeps_one_state else str(options.limit or 0)
            kind = checkpoint.Kind(elsewhere, options.save_only_model, options.keeps_one_state, limit)
            checkpoint.write_marker(saved, self._run, self._further_settings, kind)
        best = self._best.update(state)
        if args.should_save:
            checkpoint.remove_oldest(machines.folder, options.limit, best)
            if options.keeps_one_state and not options.save_only_model:
                for older in checkpoint.whole_in(machines.folder)[:-1]:
                    checkpoint.reduce_to_weights(older)
        machines.follow_the_first()
        machines.peers.wait_for_everyone()

    def _copy_tokenizer(self, saved: Path) -> None:
        for pattern in _TOKENIZER_FILES:
            for path in filter(Path.is_file, self._base.glob(pattern)):
                shutil.copyfile(path, saved / path.name)
