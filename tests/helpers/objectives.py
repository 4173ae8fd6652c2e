"""Objectives that use every part of the seam, and their losses by stock transformers, one sequence at a time."""

import torch
from torch.nn.functional import softplus

from ascend_recipes.data.batches.packing import IGNORE
from common.objectives import LossSum, Objective


def stock_logprobs(model, sequence, temperature=1.0):
    """By position in the sequence, for its targets."""
    ids = torch.tensor([list(sequence.input_ids)])
    table = (model(input_ids=ids, use_cache=False).logits[0] / temperature).log_softmax(-1)
    return {i: table[i - 1, label] for i, label in enumerate(sequence.labels) if i and label != IGNORE}


class Weighted(Objective):
    """Like a policy gradient: each target has a weight from its sequence and its position."""

    name, temperature = "weighted", 0.7

    def denominator(self, samples):
        return sum(map(len, samples))

    def loss_sum(self, scored):
        advantages = torch.tensor([sequence.extras["advantage"] for sequence in scored.sequences])
        return LossSum(-(scored.logprobs * advantages[scored.owners] / scored.offsets).sum())

    def by_stock(self, model, samples):
        sequences = [sequence for sample in samples for sequence in sample]
        terms = [
            -logprob * sequence.extras["advantage"] / offset
            for sequence in sequences
            for offset, logprob in stock_logprobs(model, sequence, self.temperature).items()
        ]
        return sum(terms) / len(sequences)


class FirstIsPreferred(Objective):
    """Like a preference: a sample's loss is no sum over its sequences."""

    name, metrics, couples_sequences = "first_is_preferred", ("margin",), True

    def denominator(self, samples):
        return len(samples)

    def loss_sum(self, scored):
        sums = scored.sequence_sums()
        margins = torch.stack([sums[first] - sum(sums[i] for i in others) for first, *others in scored.samples()]) / 100
        return LossSum(softplus(-margins).sum(), {"margin": margins.sum()})

    def margins_by_stock(self, model, samples):
        sums = [[sum(stock_logprobs(model, sequence).values()) for sequence in sample] for sample in samples]
        return torch.stack([first - sum(others) for first, *others in sums]) / 100

    def by_stock(self, model, samples):
        return softplus(-self.margins_by_stock(model, samples)).mean()
