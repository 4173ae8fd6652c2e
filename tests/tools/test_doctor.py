"""The doctor, on sound and broken machines, and the advice that it shares with the recipes."""

import json
import os
import re
import shutil
import socket
from importlib import metadata

import pytest

from ascend_recipes.base import known_errors
from common.training.trainer import PackedTrainer
from tests.helpers import ascend, warm
from tests.helpers.support import (
    RECIPE,
    ROOT,
    SHARED,
    needs_shared,
    recipe_flags,
    refusal,
    run_script,
    script,
    tool_module,
)
from tests.tools.test_monitor import install_smi, npu_table

DOCTOR = ROOT / "tools/doctor.py"


def examine(*flags, **env):
    ended = ascend.python(DOCTOR, "--json", *flags, **env)
    report = json.loads(ended.stdout)
    assert (ended.returncode, ended.stderr) == (int(not report["ok"]), "")
    assert all(finding["remedy"] for finding in report["findings"] if finding["status"] != "ok")
    return report, {finding["name"]: finding for finding in report["findings"]}


def with_smi(folder, chips=2, **options):
    return {"PATH": f"{install_smi(folder, npu_table(*[(3_400, 0, 40)] * chips, **options))}:{os.environ['PATH']}"}


@pytest.mark.simulated_npu
@pytest.mark.parametrize("installed", [False, True])
def test_without_cann_it_names_set_env(installed, tmp_path):
    ended = ascend.python(DOCTOR, "--full", **ascend.machine(tmp_path, cann=installed and ascend.OLDEST_CANN))
    assert (ended.returncode, ended.stderr) == (1, "")
    assert "Traceback" not in ended.stdout
    assert (f"{tmp_path}/Ascend/cann/set_env.sh" if installed else "/usr/local/Ascend/cann/set_env.sh") in ended.stdout


@pytest.mark.slow
@pytest.mark.simulated_npu
def test_full_on_two_cards(tmp_path):
    env = ascend.machine(tmp_path, sourced=True, cards=2, faults="npu_swiglu=gradient") | with_smi(tmp_path)
    listed = shutil.copytree(next(ascend.SIMULATOR.glob("*.dist-info")), tmp_path / "site/torch_npu-0.dist-info")
    (listed / "METADATA").write_text(f"Name: torch_npu\nVersion: {metadata.version('torch').partition('+')[0]}\n")
    env["PYTHONPATH"] = f"{listed.parent}:{env['PYTHONPATH']}"
    env |= warm.with_warm_children(ascend.warm_simulator())
    env |= {"HCCL_IF_IP": "10.1.2.3", "HF_HOME": str(tmp_path / "my models")}
    report, found = examine("--report", tmp_path / "sent.json", **env, HF_TOKEN="secret")
    assert report["ok"], [finding for finding in found.values() if finding["status"] == "fault"]
    assert "secret" not in json.dumps(report)
    assert [card["name"] for card in found["devices"]["facts"]["cards"]] == ["Ascend910B2"] * 2
    for name in (
        "npu_fusion_attention",
        "npu_sdpa",
        "npu_rms_norm",
        "npu_rotary_mul",
        "fused_adamw",
        "npu_nf4",
    ):
        assert min(found[name]["facts"]["fused_ms"], found[name]["facts"]["plain_ms"]) > 0
    assert (found["npu_swiglu"]["status"], found["npu_swiglu"]["detail"][:12]) == ("warning", "its gradient")
    assert all(
        found[name]["status"] == "ok" for name in ("--quantize nf4", "--quantize int8", "training step", "LoRA step")
    )
    assert found["fused_lora"]["status"] == found["frozen_head_loss"]["status"] == found["generation"]["status"] == "ok"
    assert "npu_fusion_attention" in found["training step"]["facts"]["fast_paths"]
    assert (found["all-reduce"]["status"], "2 cards" in found["all-reduce"]["detail"]) == ("ok", True)

    text = (tmp_path / "sent.json").read_text()
    runs = {one["name"][7:]: one["facts"] for one in json.loads(text)["findings"] if one["name"].startswith("run of ")}
    assert list(runs) == [case.name for case in tool_module("_diagnosing.short_runs").CASES]
    assert runs["DPO"]["device_name"] == "Ascend910B2" and runs["full tuning on two cards"]["world_size"] == 2
    assert runs["KTO"]["losses"][0] == pytest.approx(0.5, abs=0.02) and "npu_nf4" in runs["QLoRA"]["fast_paths"]
    private = ["secret", "10.1.2.3", "my models", tmp_path.name, str(ROOT), "/tmp", socket.gethostname()]
    assert [word for word in private if word in text] == []


def test_a_report_keeps_versions_and_source_lines_and_nothing_private(tmp_path, monkeypatch):
    report = tool_module("_diagnosing.report")
    monkeypatch.setattr(socket, "gethostname", lambda: "acme-7.corp.example")
    monkeypatch.setenv("LOGNAME", "wang")
    monkeypatch.setenv("HF_HOME", "/data/客户 甲/models")
    said = {
        "9 GiB free in /data/客户 甲/models/hub": "9 GiB free in <path>",
        'File "/opt/x/lib/site-packages/torch/nn.py", line 3': 'File "<path>/torch/nn.py", line 3',
        f'File "{ROOT}/common/recipe.py"': 'File "<path>/common/recipe.py"',
        "can't open '/mnt/plans.xlsx', or ~/a/b; --x=/mnt/c": "can't open '<path>', or <path>; --x=<path>",
        "[acme-7:12] wang@acme-7.corp.example": "[<name>:12] <name>@<name>",
        "10.0.0.7:29500, fe80::1:2:3": "<address>:29500, <address>",
        "12:30:01, torch 2.10.0.post4, 1,200 tokens/s, 4/4": "12:30:01, torch 2.10.0.post4, 1,200 tokens/s, 4/4",
    }
    findings = [{"name": "a", "facts": {"log": list(said)}}, {"name": "driver", "detail": "24.1.0.3"}]
    report.write(tmp_path / "sent.json", {"findings": findings})
    first, driver = json.loads((tmp_path / "sent.json").read_text())["findings"]
    assert (first["facts"]["log"], driver) == (list(said.values()), findings[1])
    report.require_writable(tmp_path / "sent.json")
    (tmp_path / "mine.json").write_text("{}")
    assert "is no earlier report" in refusal(DOCTOR, "--report", tmp_path / "mine.json")


@pytest.mark.slow
def test_full_on_this_machine():
    report, found = examine("--full")
    assert report["ok"]
    assert found["training step"]["status"] == found["LoRA step"]["status"] == found["generation"]["status"] == "ok"


@pytest.mark.slow
def test_with_no_package_at_all():
    ended = ascend.python("-S", DOCTOR)
    assert (ended.returncode, ended.stderr) == (1, "")
    assert all(words in ended.stdout for words in ("torch is missing", "make setup"))


@pytest.fixture
def broken(tmp_path):
    """An Ascend machine whose torch has given versions, and crashes on import."""

    def examine_with(
        torch="2.12.0+cpu", npu="2.12.0", cann="9.1.0", crash="os.abort()", health="OK", build="cpu", **env
    ):
        script(tmp_path / "site/torch/__init__.py", f"import os\n{crash}")
        script(tmp_path / "site/torch/version.py", f"__version__ = '{torch.partition('+')[0]}+{build}'")
        script(tmp_path / "site/torch_npu.py", "import torch")
        for name, version in {"torch": torch, "torch_npu": npu}.items():
            (tmp_path / f"site/{name}-0.dist-info").mkdir()
            (tmp_path / f"site/{name}-0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        env |= {"PYTHONPATH": str(tmp_path / "site"), **with_smi(tmp_path, health=health)}
        return examine(ASCEND_HOME_PATH=str(ascend.install_cann(tmp_path / "cann", cann)), **env)[1]

    return examine_with


@pytest.mark.parametrize(
    ("machine", "check", "status", "said"),
    [
        ({}, "pairing", "ok", "CANN 9.1.0"),
        ({"torch": "2.9.0", "npu": "2.9.0.post2", "cann": "9.0.0"}, "pairing", "ok", "post2"),
        ({"torch": "2.13.0"}, "pairing", "fault", "one release"),
        ({"torch": "2.12.0+cu130"}, "pairing", "fault", "CPU build"),
        ({"torch": "2.12.0", "build": "cu130"}, "pairing", "fault", "CPU build"),
        ({"torch": "2.7.1", "npu": "2.7.1", "cann": "8.3.RC1"}, "pairing", "ok", "CANN 8.3.RC1"),
        ({"cann": "8.5.0"}, "pairing", "warning", "Set TORCH_NPU=2.9.0,"),
        ({"cann": "8.2.RC1"}, "pairing", "warning", "CANN 8.3 to 9.2"),
        ({"RANK_TABLE_FILE": "hccl.json"}, "RANK_TABLE_FILE", "warning", "every card in hccl.json"),
        ({"torch": "2.1.0", "npu": "2.1.0"}, "packages", "fault", "torch is 2.1.0"),
        ({"health": "Critical"}, "driver", "warning", "chip 1 (Critical)"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "0,1"}, "ASCEND_RT_VISIBLE_DEVICES", "ok", "0,1"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "1,0"}, "ASCEND_RT_VISIBLE_DEVICES", "fault", "ascending"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "0, 1"}, "ASCEND_RT_VISIBLE_DEVICES", "fault", "no spaces"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "4,5"}, "ASCEND_RT_VISIBLE_DEVICES", "fault", "0 to 1"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, "CUDA_VISIBLE_DEVICES", "warning", "ASCEND_RT_VISIBLE_DEVICES"),
        ({"PYTORCH_ALLOC_CONF": "a", "PYTORCH_NPU_ALLOC_CONF": "a"}, "allocator", "fault", "two names"),
        ({"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True,max_split_size_mb:64"}, "allocator", "fault", "only"),
        ({}, "devices", "fault", "status -6"),
        ({"crash": "raise ImportError('_C.so: undefined symbol: x')"}, "devices", "fault", "not a pair"),
    ],
    ids=str,
)
def test_each_fault_has_its_remedy(machine, check, status, said, broken):
    finding = broken(**machine)[check]
    assert finding["status"] == status
    assert said in finding["detail"] + finding["remedy"]


@needs_shared
def test_every_error_of_the_fact_sheet_has_advice_of_its_own():
    section = (SHARED / "ascend-facts.md").read_text().partition("## 14.")[2].partition("## 15.")[0]
    given = []
    for cell in re.findall(r"^\| \d+ \| (.*?) \|", section, re.MULTILINE):
        spellings = [" ".join(re.findall("`(.*?)`", part)) for part in cell.split(";")]
        (answer,) = {tuple(known_errors.explain(f"RuntimeError: {text}")) for text in spellings}
        given += answer
    assert len(given) == len(set(given)) == 21


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
def test_a_log_is_explained_first_error_first(encoding, tmp_path, capsys):
    lines = ["训练 step 207001 loss 1.2", "\x1b[31mEJ0001: Failed to initialize the HCCP process", "EI0006", "EJ0001"]
    (tmp_path / "log").write_text("\r\n".join(lines), encoding=encoding)
    with pytest.raises(SystemExit, match="1"):
        run_script(DOCTOR, "--log", tmp_path / "log")
    said = capsys.readouterr().out
    assert (said.count("FAULT"), "\x1b" in said) == (2, False)
    assert said.index("An earlier job") < said.index("HCCL_CONNECT_TIMEOUT")


def test_a_log_with_nothing_known_or_no_log(tmp_path, capsys):
    (tmp_path / "log").write_bytes(bytes(range(256)))
    with pytest.raises(SystemExit, match="0"):
        run_script(DOCTOR, "--log", tmp_path / "log")
    assert "No known error" in capsys.readouterr().out
    assert "No such file" in refusal(DOCTOR, "--log", tmp_path / "nowhere")


@pytest.mark.parametrize(
    "where", [(PackedTrainer, "compute_loss"), ("transformers.AutoModelForCausalLM.from_pretrained",)]
)
def test_a_recipe_that_dies_of_a_known_error_adds_the_advice(where, model_folder, chats, tmp_path, monkeypatch):
    def die(*_, **__):
        raise RuntimeError("Tensor self not implemented for DT_BFLOAT16")

    monkeypatch.setattr(*where, die)
    with pytest.raises(SystemExit, match=r"for DT_BFLOAT16\s+Error: This chip has no bf16. Use --"):
        run_script(RECIPE / "train.py", *recipe_flags(model_folder, chats, tmp_path / "out"))
