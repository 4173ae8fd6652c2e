"""The vendor's limits on each operator, as the simulated NPU holds them, and the recording of operators."""

import pytest

from tests.helpers import ascend, support
from tests.listings import npu_operators

pytestmark = pytest.mark.simulated_npu


def test_in_process(tmp_path):
    """The tests that need the device in their own process, which this one must not have."""
    tests, env = ascend.SIMULATOR / "limits_on_device.py", ascend.machine(tmp_path, sourced=True)
    ended = ascend.python("-m", "pytest", "-q", "-p", "no:cacheprovider", tests, **env)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert " passed" in ended.stdout.splitlines()[-1]


@pytest.mark.slow
def test_a_recorded_job_is_summed_up_and_its_unread_operators_are_named(tmp_path):
    program = tmp_path / "program.py"
    program.write_text("import torch\ntorch.tensor([[1, 2, 3]]).npu().cumsum(1).float().erf()\n")
    assert npu_operators.run(npu_operators.Job(program, []), ascend.NEWEST_CANN, tmp_path / "kept/job")
    tables, unread = npu_operators.summary(tmp_path / "kept")
    assert "| `cumsum` | int64 | 2 |  | 910B2 |" in tables
    assert f"| `cumsum` | {program}:<module> |" in tables  # on the AI CPU
    assert unread == [f"erf, from {program}:<module>"]
    (calls,) = (tmp_path / "kept/job/calls").iterdir()
    assert {call["cann"] for call in support.read_jsonl(calls)} == {ascend.NEWEST_CANN}
