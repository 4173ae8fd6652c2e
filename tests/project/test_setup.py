"""Set-up: what it chooses for each machine, and what it says when the real pip fails."""

import functools
import json
import platform
import re
import shlex
import sys
import threading
import tomllib
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from ascend_recipes.base import known_errors
from ascend_recipes.base.commands import requirements_of
from tests.helpers import uv
from tests.helpers.ascend import CANN_PAIRS, OLDEST_CANN
from tests.helpers.support import ROOT, script
from tests.stand_ins.machines import Machine, pins

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="elsewhere there is only one build of torch")
ARM = {"processor": "aarch64"}
NUMPY_1 = "numpy==1.26.4"


@pytest.mark.parametrize(
    ("machine", "env", "pinned"),
    [
        ({}, {}, ["torch==2.13.0+cpu"]),
        (ARM, {}, ["torch==2.10.0"]),
        (ARM | {"cann": "9.2.1"}, {}, ["torch==2.10.0", "torch-npu==2.10.0.post7"]),
        (ARM | {"cann": "9.1.0"}, {}, ["torch==2.10.0", "torch-npu==2.10.0.post4"]),
        (ARM | {"cann": "9.0.0"}, {}, ["torch==2.10.0", "torch-npu==2.10.0.post2"]),
        (ARM | {"cann": "8.5.2"}, {}, ["torch==2.9.0", "torch-npu==2.9.0", NUMPY_1]),
        (ARM | {"cann": "8.3.RC1"}, {}, ["torch==2.7.1", "torch-npu==2.7.1", NUMPY_1]),
        (ARM | {"cann": "8.5.0"}, {"NUMPY": "2.2.6"}, ["torch==2.9.0", "torch-npu==2.9.0", "numpy==2.2.6"]),
        (ARM | {"cann": "8.3.RC1"}, {"TORCH_NPU": "2.8.0"}, ["torch==2.8.0", "torch-npu==2.8.0", NUMPY_1]),
        (ARM | {"cann": "unknown"}, {"CANN": "8.5"}, ["torch==2.9.0", "torch-npu==2.9.0", NUMPY_1]),
        (ARM, {"CANN": "8.5"}, ["torch==2.10.0"]),  # for `make docker`, on a host that has none
        (ARM | {"cann": "9.1.0"}, {"TORCH": "2.12.0"}, ["torch==2.12.0+cpu", "torch-npu==2.12.0"]),
        ({"cann": "8.5.0", "gpu": "580.65 9.0"}, {}, ["torch==2.9.0+cpu", "torch-npu==2.9.0", NUMPY_1]),
        ({"cann": "9.1.0"}, {"TORCH_NPU": "2.9.0.post6"}, ["torch==2.9.0+cpu", "torch-npu==2.9.0.post6"]),
        ({"gpu": "580.65.06 9.0"}, {}, ["torch==2.13.0"]),
        ({"gpu": "535.104.05 8.0"}, {}, ["torch==2.13.0+cu126"]),
        ({"gpu": "580.65.06 8.0 7.0"}, {}, ["torch==2.13.0+cu126"]),  # a V100 among them
        ({"gpu": "570.133.07 12.0"}, {}, ["torch==2.10.0"]),
        ({"gpu": "535.104.05 8.0"}, {"TORCH": "2.7.1"}, ["torch==2.7.1"]),
        ({"gpu": "470.57.02 8.0"}, {"TORCH_BUILD": "cpu"}, ["torch==2.13.0+cpu"]),
    ],
    ids=str,
)
def test_torch_and_numpy_follow_the_machine(machine, env, pinned, tmp_path):
    ended = Machine.at(tmp_path, **machine).printed(**env)
    assert (ended.returncode, pins(ended.stdout), "Warning" in ended.stderr) == (0, pinned, False), ended.stderr
    assert ("--index-url" in ended.stdout) == ("+" in pinned[0])
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize("cann", ["9.3.0", "10.0.RC1"])
def test_a_newer_cann_gets_the_newest_pair_and_a_warning(cann, tmp_path):
    ended = Machine.at(tmp_path, cann=cann, **ARM).printed()
    assert (ended.returncode, pins(ended.stdout)[1]) == (0, f"torch-npu=={CANN_PAIRS['9.2'][0]}")
    assert "Warning: CANN" in ended.stderr


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"cann": "8.2.RC1"}, "CANN 8.2.RC1 has no torch-npu that we can use. Install CANN 8.3 to 9.2"),
        ({"cann": "unknown"}, "CANN's version can't be read"),
        ({"gpu": "470.57.02 8.0"}, "driver 470.57.02"),
        ({"gpu": "535.104.05 3.7"}, "compute capability 3.7"),
    ],
    ids=str,
)
def test_a_machine_that_cannot_be_served_gets_its_cause_and_a_remedy_that_works(machine, cause, tmp_path):
    host = Machine.at(tmp_path, **machine)
    ended = host.printed()
    assert (ended.returncode, ended.stdout, cause in ended.stderr) == (1, "", True), ended.stderr
    for name, value in re.findall(r"(\w+)=(\S+) make setup", ended.stderr):
        assert host.printed(**{name: value}).returncode == 0


@pytest.mark.parametrize(
    ("cann", "version", "wanted"), [("9.1.0", "3.10", "3.11 to 3.13"), ("8.3.RC1", "3.12", "3.11")]
)
def test_a_python_without_wheels_is_named_or_replaced_by_condas(cann, version, wanted, tmp_path):
    host = Machine.at(tmp_path, cann=cann, **ARM)
    for name in ("python3", "python", "python3.11", "python3.12", "python3.13"):
        host.python(version, name)
    ended = host.printed(PYTHON="")
    assert (ended.returncode, ended.stdout) == (1, "")
    assert f"need Python {wanted}, and python3 is Python {version}.0. Install Python 3.11" in ended.stderr
    assert host.printed(PYTHON=host.python("3.11")).returncode == 0
    script(tmp_path / "bin/conda", "exit 1")
    conda, venv, *_ = host.printed(PYTHON="").stdout.splitlines()
    assert (conda.split()[-1], venv.split()[0]) == ("python=3.11", ".venv-python/bin/python")


def test_numpy_1_gets_a_python_that_it_has_a_wheel_for(tmp_path):
    host = Machine.at(tmp_path, cann="8.5.0", **ARM)
    env = {"PYTHON": host.python("3.13"), "TORCH_NPU": "2.9.0.post6"}  # which has a wheel for that Python
    assert "need Python 3.11 to 3.12" in host.printed(**env).stderr
    assert host.printed(**env, NUMPY="2.2.6").returncode == 0


def test_a_compiler_that_does_not_start_is_blamed_on_numpy_2_as_well():
    (advice,) = known_errors.explain("AclSetCompileopt(ACL_PRECISION_MODE), error code is 500001")
    assert "below CANN 9.0 it may need numpy 1.26" in advice


def test_mindspore_gets_a_python_that_it_has_a_wheel_for(tmp_path):
    host, command = Machine.at(tmp_path), ["bash", "scripts/setup-mindspore.sh", "--print"]
    for name in ("python3", "python", "python3.11", "python3.12", "python3.13"):
        host.python("3.13", name)
    refused = host.run(*command)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert re.search(r"need Python 3\.11 to 3\.12, .* make setup-mindspore$", refused.stderr)
    host.python("3.12", "python3.12")
    assert host.run(*command).stdout.startswith("python3.12 -m venv")


def test_the_lowest_environment_has_the_torch_and_numpy_of_the_oldest_cann(tmp_path):
    host = Machine.at(tmp_path, cann=f"{OLDEST_CANN}.0", **ARM)
    torch, _, numpy = pins(host.printed().stdout)
    variables = f"{torch} {numpy}".replace("==", "=").upper()
    assert f"{variables} bash scripts/setup.sh" in host.run("make", "--dry-run", "test-lowest-torch").stdout


def test_a_developers_tools_keep_the_numpy_that_was_chosen(tmp_path):
    host = Machine.at(tmp_path)
    (tmp_path / ".venv/lib/python3.12/site-packages/numpy-1.26.4.dist-info").mkdir(parents=True)
    script(tmp_path / ".venv/bin/python", 'echo "$@"')
    assert pins(host.run("bash", "scripts/add-tools.sh", "test").stdout) == [NUMPY_1]


def test_no_pyarrow_is_allowed_that_would_fail_beside_numpy_1():
    """From 26 on it needs NumPy 2, and its metadata does not tell pip."""
    lines = [line.partition("#")[0] for line in (ROOT / "requirements.txt").read_text().splitlines()]
    allowed = {one.name: one.specifier for one in map(Requirement, filter(None, lines))}
    assert ("1.26.4" in allowed["numpy"], "26.0.0" in allowed["pyarrow"]) == (True, False)


@pytest.mark.parametrize(("target", "tools"), [("demo", []), ("lora", []), ("test", ["test"]), ("lint", ["lint"])])
def test_only_a_developers_targets_add_a_developers_tools(target, tools, tmp_path):
    host = Machine.at(tmp_path)
    commands = host.run("make", "--dry-run", target).stdout
    assert ("scripts/setup.sh" in commands, re.findall(r"add-tools.sh (\w+)", commands)) == (True, tools)
    assert re.findall(r"\.\[(.*)\]", host.printed().stdout) == ["quantize,onnx,gguf,documents,deepspeed"]


def test_mindspores_bounds_are_those_of_the_other_recipes():
    ours, theirs = (
        {line.partition(">=")[0]: line for line in (ROOT / name).read_text().splitlines() if ">=" in line}
        for name in ("requirements.txt", "requirements-mindspore.txt")
    )
    assert [line for name, line in theirs.items() if ours.get(name, line) != line] == []
    assert len(ours.keys() & theirs.keys()) > 10


def write_wheel(folder, name, version, source=""):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}/__init__.py": source,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


@pytest.fixture
def kunpeng(tmp_path):
    """A machine with CANN 9.1 and a mirror on the loopback. Its project has no dependencies, and builds by copying."""
    host, asked = Machine.at(tmp_path / "project", cann="9.1.0", **ARM), []
    write_wheel(host.folder, "project", "1")
    (host.folder / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="b"\nbackend-path=["."]')
    copy = "os.path.basename(shutil.copy('project-1-py3-none-any.whl', folder))"
    (host.folder / "b.py").write_text(f"import os, shutil\ndef build_editable(folder, *_, **__): return {copy}")
    for name, version in {"torch": "2.10.0", "attrs": "1", "decorator": "1"}.items():
        write_wheel(tmp_path / "mirror" / name, name, version)

    class Mirror(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Mirror, directory=tmp_path / "mirror")) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield host, f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


@pytest.mark.slow
def test_a_dead_mirror_and_a_missing_wheel_are_told_apart_and_set_up_carries_on(kunpeng, tmp_path):
    host, mirror, asked = kunpeng
    dead = host.run("make", "setup")
    assert dead.returncode
    assert "index at http://127.0.0.1:9 does not answer, or refuses us. Set PIP_INDEX_URL" in dead.stderr

    lacking = host.run("make", "setup", PIP_INDEX_URL=mirror)
    assert re.search(r"no wheel of torch-npu==2\.10\.0\.post4 .* on aarch64.*PIP_FIND_LINKS", lacking.stderr)
    assert not (host.folder / ".venv/ready").exists()

    write_wheel(tmp_path / "wheels", "torch_npu", "2.10.0.post4")
    mended = host.run("make", "setup", PIP_INDEX_URL=mirror, PIP_FIND_LINKS=str(tmp_path / "wheels"))
    assert mended.returncode == 0, mended.stderr
    assert host.run(".venv/bin/python", "-c", "import project, torch, torch_npu").returncode == 0
    assert asked.count("/torch/torch-2.10.0-py3-none-any.whl") == 1


def image_with(folder, versions, source=""):
    """The variables of an image whose Python has these packages."""
    for name, version in versions.items():
        write_wheel(folder, name, version, source)
    for wheel in folder.glob("*.whl"):
        zipfile.ZipFile(wheel).extractall(folder / "site")
    script(folder / "python", f'PYTHONPATH={folder / "site"} exec {sys.base_prefix}/bin/python3 "$@"')
    return {"PYTHON": str(folder / "python")}


@pytest.mark.slow
def test_an_images_own_pair_is_used_and_its_other_packages_are_not(kunpeng, tmp_path):
    host, mirror, asked = kunpeng
    image = image_with(tmp_path / "image", {"torch": "2.7.1", "torch_npu": "2.7.1.post2", "sklearn": "1.0"})
    for _ in range(2):
        ended = host.run("make", "setup", PIP_INDEX_URL=mirror, **image)
        assert (ended.returncode, "Using torch 2.7.1 and torch_npu 2.7.1.post2" in ended.stderr) == (0, True)
    assert not any("torch" in path for path in asked)
    listed = json.loads(host.run(".venv/bin/python", "-m", "pip", "list", "--format=json").stdout)
    assert ({"name": "torch", "version": "2.7.1"} in listed, "sklearn" in str(listed)) == (True, False)
    assert host.run(".venv/bin/python", "-c", "import torch, torch_npu").returncode == 0


def test_an_images_own_pair_gets_the_numpy_of_its_cann(tmp_path):
    image = image_with(tmp_path / "image", {"torch": "2.7.1", "torch_npu": "2.7.1"})
    ended = Machine.at(tmp_path / "project", cann="8.3.RC1", **ARM).printed(**image)
    assert ("Using torch 2.7.1" in ended.stderr, pins(ended.stdout)) == (True, [NUMPY_1])


@pytest.mark.parametrize(
    ("torch", "torch_npu", "source", "reason"),
    [
        ("2.6.0", "2.6.0", "", "we need a torch from 2.7.1"),
        ("2.9.0", "2.7.1", "", "different releases"),
        ("2.9.0", "2.9.0", "raise ImportError('undefined symbol')", "can't be imported (undefined symbol)"),
    ],
)
def test_an_images_pair_that_does_not_work_is_passed_over_with_the_reason(torch, torch_npu, source, reason, tmp_path):
    image = image_with(tmp_path / "image", {"torch": torch, "torch_npu": torch_npu}, source)
    ended = Machine.at(tmp_path / "project", cann="9.1.0", **ARM).printed(**image)
    assert (reason in ended.stderr, pins(ended.stdout)) == (True, ["torch==2.10.0", "torch-npu==2.10.0.post4"])


@pytest.mark.slow
@pytest.mark.parametrize("cann", list(CANN_PAIRS))
def test_an_ordinary_mirror_has_a_wheel_of_all_that_a_kunpeng_needs(cann, tmp_path):
    commands = Machine.at(tmp_path, cann=f"{cann}.0", **ARM).printed().stdout
    assert "--index-url" not in commands
    words = [word for line in commands.splitlines() if " install " in line for word in shlex.split(line)[4:]]
    (extras,) = re.findall(r"\.\[(.*)\]", commands)
    wanted = [*pins(commands), *(word for word in words if word in ("attrs", "decorator"))]
    wanted += [one for name in extras.split(",") if name != "deepspeed" for one in requirements_of(name)]
    wanted += [line for line in metadata.requires("deepspeed") if not Requirement(line).marker]  # it has no wheel

    python = "3.12" if cann == "8.5" else "3.11"  # there, the newest SciPy no longer takes NumPy 1
    options = ["--python-platform=aarch64-manylinux_2_28", f"--python-version={python}"]  # glibc 2.28, as in EulerOS
    lock = uv.pip("compile", *options, "--format=pylock.toml", "-", ROOT / "requirements.txt", typed="\n".join(wanted))

    wheels = {one["name"]: one["wheels"][0]["url"] for one in tomllib.loads(lock)["packages"]}
    assert all(url.endswith(("aarch64.whl", "any.whl")) for url in wheels.values())
    assert ("numpy-1.26" in wheels["numpy"]) == cann.startswith("8.")
    assert {"torch", "torch-npu", "transformers", "bitsandbytes", "onnxruntime"} <= wheels.keys()
    assert not [name for name in wheels if name.startswith(("nvidia-cu", "triton", "pytest", "ruff", "shellcheck"))]
