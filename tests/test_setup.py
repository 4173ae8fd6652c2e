"""What `make setup` asks of pip, and `make docker` of Docker, with stand-ins that only record."""

import os
import platform
import re
import shutil
import subprocess

import pytest

from tests.support import ROOT, script

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="elsewhere there is only one build of torch")


def run_setup(folder, cann=None, gpu=False, **env):
    for name in ("scripts", "common"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("python", "pip"):
        script(folder / ".venv/bin" / name, 'echo "$@"')
    script(folder / "bin/nvidia-smi", f"exit {int(not gpu)}")
    env = {"HOME": str(folder), "PATH": f"{folder / 'bin'}:{os.environ['PATH']}", **env}
    if cann:
        script(folder / f"cann/{platform.machine()}-linux/ascend_toolkit_install.info", f"version={cann}")
        env["ASCEND_HOME_PATH"] = str(folder / "cann")
    return subprocess.run(["bash", folder / "scripts/setup.sh"], env=env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("machine", "pinned"),
    [
        ({}, ["torch==2.13.0+cpu"]),
        ({"gpu": True}, ["torch==2.13.0"]),
        ({"cann": "9.1.0"}, ["torch==2.12.0+cpu", "torch-npu==2.12.0"]),
        ({"cann": "9.0.0"}, ["torch==2.10.0+cpu", "torch-npu==2.10.0.post2"]),
        ({"cann": "8.5.0", "gpu": True}, ["torch==2.9.0+cpu", "torch-npu==2.9.0"]),
        ({"cann": "9.1.0", "TORCH_NPU": "2.9.0.post6"}, ["torch==2.9.0+cpu", "torch-npu==2.9.0.post6"]),
    ],
)
def test_the_build_of_torch_follows_the_machine(machine, pinned, tmp_path):
    ended = run_setup(tmp_path, **machine)
    assert [word for word in ended.stdout.split() if "==" in word] == pinned
    assert ended.returncode == 0


def test_an_unknown_cann_is_not_guessed_at(tmp_path):
    ended = run_setup(tmp_path, cann="8.2.RC1")
    assert (ended.returncode, ended.stdout) == (1, "")
    assert "CANN 8.2.RC1" in ended.stderr


def run_docker(folder, *present, **env):
    for name in present:
        script(folder / name, "")
    script(folder / "bin/docker", 'echo "$@"')
    env = {"HOME": str(folder), "HOST_ROOT": str(folder), "PATH": f"{folder / 'bin'}:{os.environ['PATH']}", **env}
    return subprocess.run(["make", "-s", "docker"], env=env, cwd=ROOT, capture_output=True, text=True, check=False)


def test_the_container_gets_each_card_and_only_the_files_that_exist(tmp_path):
    devices = ["dev/davinci2", "dev/davinci7", "dev/davinci_manager", "dev/devmm_svm", "dev/hisi_hdc"]
    build, run = run_docker(tmp_path, *devices, "usr/local/sbin/npu-smi", CHIP="a3").stdout.splitlines()
    assert "--build-arg CHIP=a3" in build
    assert re.findall(rf"--device {tmp_path}/(\S+)", run) == devices
    assert re.findall(r"--volume \S+:(\S+):ro", run) == ["/usr/local/sbin/npu-smi"]


def test_a_cache_that_was_moved_is_mounted(tmp_path):
    run = run_docker(tmp_path, "dev/davinci0", MODELSCOPE_CACHE="/data/models").stdout.splitlines()[1]
    (inside,) = re.findall(r"--env MODELSCOPE_CACHE=(\S+)", run)
    assert f"--volume /data/models:{inside} " in run and "HF_HOME" not in run


@pytest.mark.parametrize(("env", "said"), [({}, "no /dev/davinci0"), ({"CHIP": "910B2"}, "CHIP is 910b")])
def test_no_image_is_built_for_a_machine_that_cannot_run_it(env, said, tmp_path):
    ended = run_docker(tmp_path, **env)
    assert (ended.stdout, said in ended.stderr) == ("", True)
