"""DPO, SimPO, ORPO and KTO. Each gets whole answers' log-probabilities, and returns sums over its rows."""

import abc
import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from common.objectives import AnswerLogprobs, LossSum, Preference

_OF_BOTH_SIDES = ("rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected")


@dataclass(frozen=True, kw_only=True)
class Method(Preference):
    """The fields of a method are its flags, with their defaults."""

    beta: float = 0.1
    # Adds that many times the supervised loss of the preferred answer. A margin also grows if both answers become less
    # likely, and this term is what stops that.
    sft_weight: float = 0.0

    def settings(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self) if field.name != "baseline"]
        return {"method": self.name} | {name: getattr(self, name) for name in names}


class OnPairs(Method):
    metrics: tuple[str, ...] = (*_OF_BOTH_SIDES, "rewards/margins", "rewards/accuracies", "preference_loss", "nll_loss")

    @abc.abstractmethod
    def loss(self, chosen: AnswerLogprobs, rejected: AnswerLogprobs) -> Tensor:
        """Return each pair's loss, without the supervised term."""

    def reward(self, answers: AnswerLogprobs) -> Tensor:
        return self.beta * (answers.gain if self.needs_reference else answers.mean_logprob)

    def further_metrics(self, chosen: AnswerLogprobs, rejected: AnswerLogprobs) -> dict[str, Tensor]:
        return {}

    def compare(self, preferred: AnswerLogprobs, dispreferred: AnswerLogprobs) -> LossSum:
        losses, supervised = self.loss(preferred, dispreferred), -preferred.mean_logprob
        margins = self.reward(preferred) - self.reward(dispreferred)
        metrics = {"rewards/margins": margins, "rewards/accuracies": (margins > 0).float()}
        metrics |= {"preference_loss": losses, "nll_loss": supervised, **self.further_metrics(preferred, dispreferred)}
        for side, answers in (("chosen", preferred), ("rejected", dispreferred)):
            metrics[f"rewards/{side}"] = self.reward(answers)
            metrics[f"logps/{side}"] = answers.logprob if self.needs_reference else answers.mean_logprob
        total = (losses + self.sft_weight * supervised).sum()
        return LossSum(total, {name: values.sum() for name, values in metrics.items()})


@dataclass(frozen=True, kw_only=True)
class DPO(OnPairs):
    """The chosen answer should gain more probability than the rejected one."""

    name = "dpo"
    needs_reference = True
    metrics = (*OnPairs.metrics, "ref_logps/chosen")
    sft_weight: float = 1.0

    def loss(self, chosen: AnswerLogprobs, rejected: AnswerLogprobs) -> Tensor:
        return -logsigmoid(self.beta * (chosen.gain - rejected.gain))

    def further_metrics(self, chosen: AnswerLogprobs, rejected: AnswerLogprobs) -> dict[str, Tensor]:
        return {"ref_logps/chosen": chosen.reference}


@dataclass(frozen=True, kw_only=True)
class SimPO(OnPairs):
    """A token of the chosen answer should be likelier than one of the rejected, by a margin."""

    name = "simpo"
    beta: float = 2.0
    sft_weight: float = 1.0
    simpo_gamma: float = 1.0

    def loss(self, chosen: AnswerLogprobs, rejected: AnswerLogprobs) -> Tensor:
        return -logsigmoid(self.beta * (chosen.mean_logprob - rejected.mean_logprob) - self.simpo_gamma)


class ORPO(OnPairs):
    """Supervised tuning on the chosen answer, and a push for its odds to exceed the rejected one's."""

    name = "orpo"
    metrics = (*OnPairs.metrics, "log_odds_ratio", "log_odds_chosen")

    def loss(self, chosen: AnswerLogprobs, rejected: AnswerLogprobs) -> Tensor:
        return -chosen.mean_logprob - self.beta * logsigmoid(_log_odds(chosen) - _log_odds(rejected))

    def further_metrics(self, chosen: AnswerLogprobs, rejected: AnswerLogprobs) -> dict[str, Tensor]:
        difference = _log_odds(chosen) - _log_odds(rejected)
        return {"log_odds_ratio": logsigmoid(difference), "log_odds_chosen": difference}


def _log_odds(answers: AnswerLogprobs) -> Tensor:
    logprob = answers.mean_logprob.clamp(max=-1e-7)  # an answer that is certain would have infinite odds
    return logprob - torch.log(-torch.expm1(logprob))


@dataclass(frozen=True, kw_only=True)
class KTO(Method):
    """A good answer should gain more probability than an answer to another prompt does, and a bad one less."""

    name = "kto"
    needs_reference = needs_baseline = True
    metrics = (*_OF_BOTH_SIDES, "ref_logps/chosen", "kl", "rows/chosen", "rows/rejected")
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    def compare(self, preferred: AnswerLogprobs, dispreferred: AnswerLogprobs) -> LossSum:
        good, bad = preferred, dispreferred
        kl = torch.as_tensor(self.baseline).clamp(min=0)
        of_good = self.desirable_weight * (1 - torch.sigmoid(self.beta * (good.gain - kl)))
        of_bad = self.undesirable_weight * (1 - torch.sigmoid(self.beta * (kl - bad.gain)))
        total = of_good.sum() + of_bad.sum() - self.sft_weight * good.mean_logprob.sum()

        metrics = {"kl": kl * (len(of_good) + len(of_bad)), "ref_logps/chosen": good.reference.sum()}
        for side, answers in (("chosen", good), ("rejected", bad)):
            metrics[f"rewards/{side}"] = self.beta * answers.gain.sum()
            metrics[f"logps/{side}"] = answers.logprob.sum()
            metrics[f"rows/{side}"] = torch.ones_like(answers.logprob).sum()
        return LossSum(total, metrics)

    def logged(self, means: dict[str, float]) -> dict[str, float]:
        """Return each side's metrics over its own rows. A step may have only good answers, or only bad ones."""
        found = {"kl": means["kl"]}
        for name in (*_OF_BOTH_SIDES, "ref_logps/chosen"):
            if share := means[f"rows/{name.partition('/')[2]}"]:
                found[name] = means[name] / share
        if found.keys() >= {"rewards/chosen", "rewards/rejected"}:
            found["rewards/margins"] = found["rewards/chosen"] - found["rewards/rejected"]
        return found
