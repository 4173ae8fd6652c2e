"""How an answer's tokens are chosen: the likeliest ones or, where the model reasons, as its maker advises."""

from dataclasses import dataclass
from typing import Any

from ascend_recipes.answers.generation.answers import Request

USUAL_TOP_K = 50  # as in transformers


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen. At temperature 0 it is the likeliest; otherwise each row draws by its own seed."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0  # of the probability that the `top_k` have together
    tempers_logprobs: bool = False  # whether a token's log-probability is given after the temperature

    @classmethod
    def for_reasoning(cls, generation_config: dict[str, Any]) -> "Sampling":
        """Return what a model's generation config says or, if that does not sample, what Qwen3's says.

        A model that always takes the likeliest token tends to repeat itself in its reasoning, and never to answer.
        """
        if not (generation_config.get("do_sample") and (temperature := generation_config.get("temperature", 1.0))):
            return cls(0.6, 20, 0.95)
        top_k = generation_config.get("top_k") or 0
        return cls(temperature, top_k if top_k > 0 else USUAL_TOP_K, generation_config.get("top_p") or 1.0)

    def describe(self) -> dict[str, Any]:
        """Return the settings under the names that servers and generation configs have."""
        return {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}


GREEDY = Sampling()


@dataclass(frozen=True)
class Reasoning:
    """Which of a model's answers begin with reasoning, and how those are sampled."""

    sampling: Sampling
    is_the_default: bool = False  # whether it also reasons when a request says nothing of that

    def applies_to(self, request: Request) -> bool:
        return self.is_the_default if request.thinking is None else request.thinking
