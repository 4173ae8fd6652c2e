import json

import pytest
from transformers import AutoConfig

from tests.helpers import published, tiny
from tests.helpers.support import SHARED, needs_shared

# `max_window_layers` counts only with a sliding window, which none of these has.
WITHOUT_EFFECT = ("_name_or_path", "auto_map", "max_window_layers")


@needs_shared
@pytest.mark.parametrize("name", [name for name in published.SETTINGS if name not in published.FROM_OTHER_SOURCES])
def test_our_settings_make_the_model_that_the_published_config_makes(name, tmp_path):
    def as_transformers_reads(config, folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(tiny.made_small(config, name)))
        return AutoConfig.from_pretrained(folder).get_text_config().to_dict()

    theirs = as_transformers_reads(json.loads((SHARED / "models" / name / "config.json").read_text()), tmp_path / "a")
    ours = as_transformers_reads(published.SETTINGS[name], tmp_path / "b")
    # Keys that only the published file has are those that transformers does not know.
    assert {
        key: (ours[key], theirs[key]) for key in ours if key not in WITHOUT_EFFECT and ours[key] != theirs[key]
    } == {}
