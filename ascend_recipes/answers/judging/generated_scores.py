"""`--metric_for_best_model`: answering the held-out rows at each evaluation, and scoring the answers."""

from typing import Any

from transformers import TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled

from ascend_recipes.answers.generation.decoding import Completion, Decoder
from ascend_recipes.answers.generation.local import Batching, read_completion
from ascend_recipes.answers.judging.eval_set import EvalSet
from ascend_recipes.answers.judging.scores import Results, Scores
from ascend_recipes.base.console import UserError
from ascend_recipes.data.samples.chat_format import ChatFormat
from ascend_recipes.data.samples.run_data import Data
from ascend_recipes.data.samples.vocabulary import stop_ids
from ascend_recipes.devices import collectives
from ascend_recipes.runs.folder.progress import bar

_ROWS_AT_ONCE = 32
_PIECES_IN_A_BATCH = 2  # without gradients, that many take less memory than the plan has for one piece of a step


class GeneratedScores:
    """Scores the model that is being trained, as `evaluate.py` will. Refuses a score that the rows don't call for."""

    def __init__(self, wanted: str, data: Data, chat_format: ChatFormat, is_tuned: bool) -> None:
        if not data.heldout:
            raise UserError(
                f"--metric_for_best_model {wanted} needs held-out rows. Give --eval_fraction or --eval_data."
            )
        self._eval_set = EvalSet(data.heldout, data.train.labels())
        self._chat_format, self._tokenizer = chat_format, chat_format.tokenizer
        self._starts_tuned, self._max_new_tokens = is_tuned, self._eval_set.enough_tokens(data.train.longest_answer())
        perfect = Scores(self._eval_set, Results(answers=[question.expected for question in self._eval_set.questions]))
        possible = [name for name, value in perfect.means.items() if value is not None]
        if wanted not in possible:
            raise UserError(
                f"--metric_for_best_model {wanted} does not apply to the held-out rows' answers. Choose one of: "
                f"{', '.join(['loss', *possible])}."
            )
        self._names = [name for name in possible if name == wanted or name in self._eval_set.task.telling_scores]

    def measure(self, model: Any, args: TrainingArguments, step: int, piece_tokens: int, plain: bool) -> dict[str, Any]:
        """Return the scores by name. All ranks must call this, and each answers its share of the questions."""
        requests = list(self._eval_set.requests(self._chat_format, is_tuned=self._starts_tuned or step > 0))
        decoder = Decoder(model, stop_ids(self._tokenizer), plain, in_step=is_deepspeed_zero3_enabled())
        batching = Batching(_ROWS_AT_ONCE, _PIECES_IN_A_BATCH * piece_tokens)
        own, written = requests[args.process_index :: args.world_size], dict[int, Completion]()
        with bar(args, "Answering", total=len(own), leave=False, delay=2) as progress:
            for batch in batching.batches(own, self._max_new_tokens, decoder.positions):
                completions = decoder.complete([request.ids for request in batch], self._max_new_tokens)
                written |= zip([request.number for request in batch], completions, strict=True)
                progress.update(len(batch))
        decoder.wait_for_the_others()
        for of_a_rank in collectives.gather(written):
            written = written | of_a_rank
        answers = [read_completion(self._tokenizer, request, written[request.number]) for request in requests]
        means = Scores(self._eval_set, Results(answers=answers)).means
        return {name: means[name] for name in self._names}
