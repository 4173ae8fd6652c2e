import pytest

from tests.common.rollouts import runs
from tests.helpers import proof
from tests.helpers.reference import with_lora


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return runs.stopping_model(tmp_path_factory.mktemp("stopping"))


@pytest.fixture(scope="session")
def start(model, tmp_path_factory):
    """An adapter that is far from the base, as after supervised tuning."""
    folder = tmp_path_factory.mktemp("start")
    adapted = with_lora(proof.stock_model(model))
    for name, weight in adapted.named_parameters():
        weight.data *= 0.3 if "lora_B" in name else 1
    adapted.save_pretrained(folder)
    return folder
