"""From a step's forward passes to an objective's loss."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ascend_recipes.data.batches.targets import Targets
from ascend_recipes.devices import collectives
from ascend_recipes.fast.loss import logprobs_of_logits
from ascend_recipes.fast.walk import ForwardPass
from common.objectives import NextToken, Objective, ScoredTargets

# Runs one forward pass on its inputs. Returns that pass's share of the summed loss, over its number of targets.
PassLoss = Callable[[Any, dict[str, Any]], Tensor]


def own_loss(model: Any, inputs: dict[str, Any]) -> Tensor:
    """Return the model's own mean cross-entropy."""
    return model(**inputs).loss


def mean_metrics(
    objective: Objective, sums: dict[str, Tensor], denominator: float, device: torch.device
) -> dict[str, float]:
    """Return what the objective logs, from its metrics' sums over all ranks. All ranks must call this."""
    if not objective.metrics:
        return {}
    own = torch.stack([sums.get(name, torch.zeros((), device=device)) for name in objective.metrics])
    means = (collectives.all_reduce(own) / denominator).tolist()
    return objective.logged(dict(zip(objective.metrics, means, strict=True)))


class Scorer:
    """Applies an objective to forward passes, and adds its metrics to `sums`."""

    def __init__(self, objective: Objective, sums: dict[str, Tensor]) -> None:
        self.objective, self._sums = objective, sums

    def pass_loss(self, targets: Targets | None) -> PassLoss:
        """Return the loss of a pass that the objective can judge by itself."""
        return functools.partial(self._loss_of_one_pass, targets) if targets else own_loss

    def replayed_losses(self, model: Any, passes: list[ForwardPass]) -> list[PassLoss]:
        """Return the losses of passes that the objective must see together.

        The passes are scored now, without gradients, and the objective's gradient is taken for the log-probabilities
        alone. Each returned loss then runs its pass again, with those gradients as the weights of its targets.
        """
        scored = self.score_without_gradients(model, passes)
        if scored is None:
            return [own_loss] * len(passes)
        scored.logprobs.requires_grad_()
        loss = self.loss_sum(scored)
        (weights,) = torch.autograd.grad(loss, scored.logprobs)
        mean, losses, start = loss.detach() / len(weights), list[PassLoss](), 0
        for targets in (one.targets for one in passes):
            end = start + len(targets.owners) if targets else start
            losses.append(functools.partial(self._replay, targets, weights[start:end], mean) if targets else own_loss)
            start = end
        return losses

    @torch.no_grad()
    def score_without_gradients(self, model: Any, passes: list[ForwardPass]) -> ScoredTargets | None:
        """Run all passes, and return their targets as one, or None if all are fillers."""
        logprobs, parts = [], []
        for one in passes:
            if one.targets:
                logprobs.append(self._logprobs(model, one.inputs, one.targets))
                parts.append(one.targets)
            else:
                model(**one.inputs)  # under ZeRO-3, the other ranks wait for this one's share of the weights
        return ScoredTargets(torch.cat(logprobs), Targets.joined(parts)) if parts else None

    def loss_sum(self, scored: ScoredTargets) -> Tensor:
        result = self.objective.loss_sum(scored)
        for name in self.objective.metrics:
            self._sums[name] = result.metrics[name].detach().float() + self._sums.get(name, 0)
        return result.loss

    def _loss_of_one_pass(self, targets: Targets, model: Any, inputs: dict[str, Any]) -> Tensor:
        if "labels" in inputs and type(self.objective) is NextToken:
            return own_loss(model, inputs)  # off the fast path, the stock loss is the reference
        scored = ScoredTargets(self._logprobs(model, inputs, targets), targets)
        return self.loss_sum(scored) / len(scored.logprobs)

    def _replay(self, targets: Targets, weights: Tensor, mean: Tensor, model: Any, inputs: dict[str, Any]) -> Tensor:
        logprobs = self._logprobs(model, inputs, targets)
        zero_with_that_gradient = (weights * (logprobs - logprobs.detach())).mean()
        return mean + zero_with_that_gradient

    def _logprobs(self, model: Any, inputs: dict[str, Any], targets: Targets) -> Tensor:
        temperature = self.objective.temperature
        if "labels" not in inputs:
            return model(**inputs, temperature=temperature).logprobs
        ids = inputs["input_ids"]
        offsets = torch.tensor(targets.offsets, device=ids.device)
        logits = model(**{name: value for name, value in inputs.items() if name != "labels"}).logits[0]
        return logprobs_of_logits(logits.index_select(0, offsets - 1), ids[0].index_select(0, offsets), temperature)
