"""What a DeepSpeed config means for memory."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Sharding:
    """What a config means for memory. Sizes are in numbers of weights."""

    stage: int
    offloads_optimizer: bool
    offloads_weights: bool
    bucket: float
    prefetch: float
    live: float
    group: float


class ShardingConfigs(Protocol):
    """The DeepSpeed configs, by the names that `--deepspeed` takes."""

    def stage(self, name: str) -> int:
        """Return the config's ZeRO stage."""

    def sharding(self, name: str, hidden_size: int) -> Sharding:
        """Return what the config means for the memory of a model of that width."""

    def require_shardable(self, name: str, quantize: str) -> None:
        """Refuse a config that can't spread a model which is quantised so."""
