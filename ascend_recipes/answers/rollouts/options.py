"""How rollouts are drawn."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RolloutOptions:
    """Each field holds the flag of the same name."""

    num_generations: int = 8
    max_new_tokens: int = 512
    temperature: float = 1.0
