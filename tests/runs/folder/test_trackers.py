"""Starting SwanLab and Weights & Biases, whose `init` takes `project` and `name`."""

import sys
from unittest import mock

import pytest

from ascend_recipes.base import trackers
from ascend_recipes.base.console import UserError


@pytest.mark.parametrize("name", ["swanlab", "wandb"])
def test_a_tracker_starts_with_the_users_names_or_says_what_it_needs(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, library := mock.Mock())
    monkeypatch.setenv(f"{name.upper()}_PROJECT", "tickets")
    trackers.start(["tensorboard", name], "first")
    library.init.assert_called_once_with(project="tickets", name="first")
    library.init.side_effect = RuntimeError("No API key")
    with pytest.raises(UserError, match=f"No API key.*{name.upper()}_MODE=offline"):
        trackers.start([name], None)
