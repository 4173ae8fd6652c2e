"""LoRA on Qwen3-32B in plain MindSpore, with the frozen weights spread over the cards.

Start or resume:  bash run.sh --data chats.xlsx
"""

import cluster  # first: it sets what MindSpore and transformers read on import

# isort: split
import os
from pathlib import Path

from ascend_recipes.base.console import say
from ascend_recipes.base.fetching import model_files
from ascend_recipes.base.fetching.model_files import ModelSource
from ascend_recipes.base.parser import pick
from ascend_recipes.data.batches.sampler import steps_in_an_epoch
from ascend_recipes.data.read_options import ReadOptions
from ascend_recipes.data.samples import lengths
from ascend_recipes.runs.folder import agreement, began_with, best_model, disk, opening, outputs
from ascend_recipes.runs.folder.identity import RunIdentity, Tuning
from ascend_recipes.runs.folder.peers import Peers
from ascend_recipes.runs.options import automatic, recipe_flags
from common.tokenization.encoder import Tokenization

import fused
import loop
import model
import options
from adapter import Adapter, LoraOptions

DEFAULTS = {
    "model": "Qwen/Qwen3-32B",
    "max_length": "auto",
    "lora_rank": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "lora_targets": "all-linear",  # q, k, v, o, gate, up and down
    "quantize": "none",  # MindSpore has no 4-bit training
    "num_train_epochs": "auto",  # by the size of the data
    "learning_rate": "auto",  # by the model's width and the length of the run
    "warmup_steps": "auto",
    "lr_scheduler_type": "cosine",
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 8,
}


def main() -> None:
    flags = options.checked(
        recipe_flags.parse(__doc__, DEFAULTS, adjust=options.restrict, stopped_run=began_with.settings)
    )

    # Whatever can be wrong with the data or the flags fails here, before 66 GB of weights are fetched.
    source = ModelSource(flags.model, flags.hub, model_files.TrainedOn.of_an_adapter(flags.adapter))
    tokenizer = model_files.load_tokenizer(str(source.folder()))
    chat_format, positions = Tokenization(tokenizer), lengths.limit_of(str(source.folder()))
    data = began_with.prepare_data(flags, began_with.settings(flags), pick(ReadOptions, flags), chat_format, positions)
    flags = options.with_length(flags, data)
    config = model.read_config(str(source.folder()), len(tokenizer), data.longest)
    ranks = cluster.start(flags.dtype, flags.use_cpu)
    frozen = model.weight_count(config)
    ranks.require_room(frozen)
    adapter = Adapter(model.projections(config), config.num_hidden_layers, pick(LoraOptions, flags))
    of_the_model = automatic.ModelFacts(config.hidden_size, frozen, config.model_type, ranks.precision)
    peers = Peers(ranks.rank, ranks.ranks, ranks.total, ranks.broadcast)
    recorded = peers.from_the_first(lambda: began_with.settings(flags))
    step_cards = began_with.step_cards(flags, ranks.ranks, recorded)
    began_with.say_if_on_other_cards(flags, ranks.ranks, step_cards)
    chosen = automatic.choose(flags, of_the_model, data, step_cards, recorded)
    chosen |= best_model.automatic_delivery(flags, data.heldout)
    automatic.announce(chosen)
    keeps_the_last = flags.load_best_model_at_end is False
    flags = flags.replace(**{name: one.value for name, one in chosen.items()})
    args = options.training_arguments(flags, ranks, data)

    identity = RunIdentity.of(source, pick(Tuning, flags), args, data, step_cards)
    agreement.require_same(peers, agreement.job_of(vars(flags), identity.describe() | identity.further_settings))
    read_paths = opening.paths_read(source, flags.data, flags.eval_data, flags.adapter)
    saving = pick(disk.SaveOptions, flags)
    in_an_epoch = steps_in_an_epoch(data.train, flags, step_cards)
    output = opening.open_folder(args, saving, identity, in_an_epoch, read_paths, flags.patience, peers)
    use = disk.estimate(saving, adapter.weights.size, is_16_bit=False, zero_stage=None, has_heldout=bool(data.heldout))
    output.require_room(use, source, frozen)
    operators = fused.checked(config, ranks) if ranks.device == "npu" and not flags.plain else fused.Operators()

    folder = str(source.folder(weights=True))
    if int(os.environ.get("NNODES", "1")) > 1:
        agreement.require_same(peers, None if args.local_process_index else agreement.weights_in(Path(folder)))
    qwen3 = model.Qwen3(config, folder, adapter, ranks, operators)
    packing = [] if flags.plain else ["packing", "shared_prefixes"]
    fast_paths = [*packing, "chunked_loss", *operators.names]
    say(f"Trainable parameters: {adapter.weights.size:,}, beside {frozen:,} frozen ones.")
    say(f"Fast path: {', '.join(fast_paths)}. Every layer is recomputed.")

    training = loop.Loop(qwen3, args, data, ranks, output, folder, identity.step_size, keeps_the_last)
    training.train()
    facts = loop.facts(ranks, fast_paths)
    if args.should_save:
        adapter.save(Path(args.output_dir), folder)
        outputs.save_model_files(args, source, tokenizer, model_files.read_json(Path(folder, "generation_config.json")))
        outputs.write_summary(
            args, training.state, training.meter, data, source, chat_format, vars(flags), facts, chosen
        )
        outputs.say_where(args.output_dir)
    ranks.finish()


if __name__ == "__main__":
    cluster.run(main)
