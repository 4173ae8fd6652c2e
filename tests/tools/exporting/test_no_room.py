"""The tools that write a folder, when a file can't be written whole."""

import errno
import os

import pytest

from ascend_recipes.base import known_errors
from tests.helpers.support import ROOT, file_size_limit, refusal, run_script


@pytest.mark.parametrize("name", ["merge", "export_gguf", pytest.param("export_onnx", marks=pytest.mark.slow)])
def test_a_limit_on_file_size_is_explained_and_leaves_nothing(name, labeller, tmp_path, capsys):
    tool = ROOT / f"tools/{name}.py"
    run_script(tool, labeller, tmp_path / "whole")
    largest = max(path.stat().st_size for path in (tmp_path / "whole").iterdir())
    for limit in (1_000, largest - 1):  # a buffered writer may not notice that its last bytes were refused
        with file_size_limit(limit):
            said = refusal(tool, labeller, tmp_path / "out")
        assert ("nothing was kept" in said, "`ulimit -f`" in said) == (True, True)
        assert not (tmp_path / "out").exists()
    assert "Traceback" not in capsys.readouterr().err


def test_each_lack_of_room_has_its_own_remedy_wherever_it_is_in_the_chain():
    def advice(error):
        outer = RuntimeError("could not save")
        outer.__cause__ = error
        return known_errors.out_of_room(outer)

    for code, remedy in ((errno.ENOSPC, "Free some space"), (errno.EDQUOT, "quota"), (errno.EFBIG, "ulimit -f")):
        assert remedy in advice(OSError(code, os.strerror(code)))
    assert advice(FileNotFoundError("no such file")) == ""
    short_write = OSError("4096 requested and 12 written")
    with file_size_limit(2**40):
        assert "ulimit -f" in advice(short_write)
    assert "disk is full" in advice(short_write)
