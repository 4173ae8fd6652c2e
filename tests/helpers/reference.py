"""What stock transformers computes, one sample at a time, and random steps to compare on."""

from array import array

import torch
from peft import LoraConfig, get_peft_model

from ascend_recipes.data.batches.packing import IGNORE, Sequence

# For a TRL config: three logged steps of plain SGD in fp32, so that an update is the gradient times the rate.
TRL_THREE_STEPS = {
    "max_steps": 3,
    "optim": "sgd",
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
}


def with_lora(model, targets="all-linear", **options):
    """Both matrices are random: with B at zero, as PEFT starts it, A would get no gradient to compare."""
    torch.manual_seed(1)
    config = LoraConfig(
        task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules=targets, init_lora_weights=False, **options
    )
    return get_peft_model(model, config)


def stock_loss(model, sequences):
    """The mean over all supervised tokens."""
    counts = [sum(label != IGNORE for label in sequence.labels[1:]) for sequence in sequences]
    losses = [
        model(input_ids=torch.tensor([list(s.input_ids)]), labels=torch.tensor([list(s.labels)]), use_cache=False).loss
        for s in sequences
    ]
    return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.requires_grad}


def assert_close(got, want, tolerance=1e-4):
    """Tensor by tensor, relative to its own size, so that a large one can't hide a wrong small one."""
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert tensor.norm() > 0, name
        assert (got[name] - tensor).norm() <= tolerance * tensor.norm(), name


def sequence(ids, trained):
    return Sequence(array("i", ids), array("i", [t if i in trained else IGNORE for i, t in enumerate(ids)]))


def random_step(rng, vocabulary=500):
    """Sequences that are new, branch off an earlier one, repeat it, stop short of it or go on past it."""
    drawn = [[rng.randrange(vocabulary) for _ in range(rng.randint(5, 40))]]
    for _ in range(rng.randint(1, 8)):
        earlier = rng.choice(drawn)
        fresh = [rng.randrange(vocabulary) for _ in range(rng.choice([2, 3, 10, 40, 150]))]
        cut = rng.randint(2, len(earlier))
        drawn.append(rng.choice([fresh, earlier[:cut] + fresh, earlier, earlier[:cut], earlier + fresh]))
    # Labels fall anywhere, also inside a shared prefix, where two samples may disagree on them.
    return [sequence(ids, rng.sample(range(1, len(ids)), rng.randint(1, len(ids) - 1))) for ids in drawn]


def stock_sequences(records, tokenizer):
    """One for each answer, from `apply_chat_template` alone."""
    for messages in (record["messages"] for record in records):
        for i in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
            options = {"add_generation_prompt": True, "enable_thinking": "reasoning_content" in messages[i]}
            prompt = tokenizer.apply_chat_template(messages[:i], **options)["input_ids"]
            ids = tokenizer.apply_chat_template(messages[: i + 1])["input_ids"][:-1]  # less the newline after the turn
            yield sequence(ids, range(len(prompt), len(ids)))
