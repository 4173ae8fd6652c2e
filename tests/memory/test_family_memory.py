"""Each family's formula against a traced step, at its published sizes, less the weights, which would hide errors."""

import pytest

from ascend_recipes.base.fetching.adapter_config import ROUTED_EXPERTS
from ascend_recipes.fast import fast_path, model_parts
from ascend_recipes.fast.blocks import delta_rule, experts
from ascend_recipes.models.families.known import family_of
from tests.helpers import published
from tests.helpers.reference import sequence
from tests.helpers.support import needs_shared
from tests.helpers.tracing import Case
from tests.models.test_families import FAMILIES

pytestmark = [pytest.mark.slow, needs_shared]
DEEPSEEK, QWEN, HYBRID, HYBRID_EXPERTS = "DeepSeek-V2-Lite", "Qwen3-30B-A3B", "Qwen3.5-0.8B", "Qwen3.5-35B-A3B"
LAYERS = 4  # which have Qwen3.5's mix of kinds


def first_layers_of(name):
    config = published.config_of(name).get_text_config()
    config.num_hidden_layers = LAYERS
    if hasattr(config, "layer_types"):
        config.layer_types = config.layer_types[:LAYERS]
    return config


def enable_unchecked(model, longest, plain):
    """Fake tensors have no numbers for a self-check."""
    base = model_parts.base_of(model)
    delta_rule.OPERATOR.install(base)
    experts.use(base, experts.in_torch)
    return fast_path.enable(model, longest, plain, may_pad=family_of(base.config).pads_pieces)


@pytest.mark.parametrize(
    ("name", "trained", "recomputed", "dropout"),
    [
        (DEEPSEEK, "usual", 0, 0),
        (DEEPSEEK, "routed", LAYERS, 0),
        (QWEN, "usual", 0, 0.05),
        (QWEN, "routed", 0, 0),
        (QWEN, "all", 0, 0),
        (HYBRID, "usual", 0, 0.05),
        (HYBRID, "usual", LAYERS, 0.05),
        (HYBRID_EXPERTS, "usual", 0, 0.05),
        (HYBRID_EXPERTS, "usual", LAYERS, 0.05),
        ("GLM-4.5-Air", "usual", 0, 0.05),
    ],
)
def test_the_plan_meets_traced_memory(name, trained, recomputed, dropout):
    config = first_layers_of(name)
    rows = [sequence(list(range(start, start + 513)), range(480, 513)) for start in range(8)]
    own = {"job": family_of(config).memory, "enable": enable_unchecked}
    own["routed"] = list(ROUTED_EXPERTS) if trained == "routed" else None
    targets = None if trained == "all" else FAMILIES[name].targets
    case = Case(config, rows, recomputed, "bf16", targets, dropout, piece=4096, **own)
    assert case.planned() - case.frozen_bytes() == pytest.approx(case.traced() - case.frozen_bytes(), rel=0.1)
