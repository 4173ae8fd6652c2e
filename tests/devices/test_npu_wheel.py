"""What we ask of the simulator, held against the real torch-npu wheel, which is downloaded and never installed."""

import ast
import re
import subprocess
import sys
import zipfile

import pytest
import torch
import yaml

from tests.helpers import support, tiny
from tests.helpers.ascend import CANN_PAIRS, FUSED, SIMULATOR, train_on_npu
from tests.helpers.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.simulated_npu]
SCHEMA_TYPES = {"Tensor": "Tensor", "int": "int", "float": "float", "str": "str", "list": "List[int]"}


@pytest.fixture(scope="module", params=[*(pairs[0] for pairs in CANN_PAIRS.values()), "2.13.0"])
def wheel(request, tmp_path_factory):
    """The one that `make setup` picks for each CANN, and the one that the simulator plays. For a Kunpeng host."""
    folder = tmp_path_factory.mktemp("wheel")
    options = ["--no-deps", "--only-binary=:all:", "--platform=manylinux_2_28_aarch64", "--python-version=3.11"]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", *options, "-d", folder, f"torch-npu=={request.param}"], check=True
    )
    return zipfile.ZipFile(next(folder.glob("*.whl")))


@pytest.fixture(scope="module")
def tables(wheel):
    """Each section of the wheel's list of operators."""
    sections = yaml.safe_load(wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"))
    return {
        name: [entry["func"] if isinstance(entry, dict) else entry for entry in sections[name]]
        for name in ("custom", "supported", "autograd")
    }


@pytest.fixture(scope="module")
def schemas(tables):
    return {
        line.partition("(")[0]: torch._C.parse_schema(line)
        for line in tables["custom"]
        if line.partition("(")[0] in FUSED
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """With bf16, dropout, recomputation and fused AdamW."""
    folder = tmp_path_factory.mktemp("run")
    rows = support.write_jsonl(folder / "rows.jsonl", support.conversations(20))
    model = tiny.save_model(folder / "model", "qwen3", "qwen3")
    return [
        train_on_npu(model, rows, folder / kind, "--quantize", kind, "--eval_fraction", 0, "--recompute", 2)
        for kind in ("none", "nf4", "int8")
    ]


@pytest.mark.parametrize("wheel", ["2.13.0"], indirect=True)
def test_the_simulator_has_the_real_signatures(schemas):
    source = ast.parse((SIMULATOR / "torch_npu/operators.py").read_text())
    for function in (node for node in source.body if getattr(node, "name", "") in FUSED):
        real = schemas[function.name].arguments
        defaults = [
            ast.literal_eval(ast.unparse(node).replace("_NO_LIMIT", "2147483647")) for node in function.args.defaults
        ]
        assert [argument.arg for argument in function.args.args] == [argument.name for argument in real]
        assert defaults == [argument.default_value for argument in real if argument.has_default_value()]
    assert sorted(schemas) == sorted(FUSED)


def test_each_of_our_calls_fits_its_schema(runs, schemas):
    calls = {line["what"] for run in runs for line in run.lines("fused")}
    assert {call.partition("(")[0] for call in calls} == set(FUSED)
    for call in calls:
        name, *given = re.split(r"\(|, ", call.removesuffix(")"))
        real = {argument.name: argument for argument in schemas[name].arguments}
        for position, (keyword, _, kind) in enumerate(word.rpartition("=") for word in given):
            argument = real.pop(keyword or schemas[name].arguments[position].name)
            assert str(argument.type) in (SCHEMA_TYPES[kind], f"Optional[{SCHEMA_TYPES[kind]}]"), call
        assert all(argument.has_default_value() for argument in real.values()), call


def test_the_grouped_product_takes_the_keywords_and_defaults_of_its_double(tables):
    source = ast.parse((SIMULATOR / "torch_npu/operators.py").read_text())
    (ours,) = (node.args for node in source.body if getattr(node, "name", "") == "npu_grouped_matmul")
    (line,) = (line for line in tables["custom"] if line.startswith("npu_grouped_matmul("))
    real = {argument.name: argument for argument in torch._C.parse_schema(line).arguments}
    assert [argument.arg for argument in ours.args] == [name for name in real if not real[name].has_default_value()]
    assert [real[one.arg].default_value for one in ours.kwonlyargs] == [node.value for node in ours.kw_defaults]
    assert str(real["group_list"].type) == "Optional[Tensor]"


def test_each_has_a_backward(wheel):
    classes = wheel.read("torch_npu/include/torch_npu/csrc/aten/Functions.h").decode()
    assert all(f"{name.title().replace('_', '')}Backward0" in classes for name in FUSED)


def test_each_aten_operator_of_a_step_has_a_kernel(runs, tables):
    registered = {f"aten::{line.partition('(')[0]}" for line in tables["supported"] + tables["autograd"]}
    # The simulator is handed the `out` form of these. A real call stops at the form that torch-npu registers.
    called_as = {"aten::index.Tensor_out": "aten::index.Tensor", "aten::scatter_add.out": "aten::scatter_add_"}
    called_as["aten::_log_softmax.out"] = "aten::_log_softmax"
    called_as["aclnnFlashAttentionScore"] = "aten::scaled_dot_product_attention"
    used = {called_as.get(line["what"], line["what"]) for run in runs for line in run.lines("aten") if line["step"] < 3}
    assert len(used) > 40
    assert sorted(used - registered) == []


def listed(title):
    """The operators in one list of the simulator's limits, which this process can't import."""
    source = ast.parse((SIMULATOR / "torch_npu/checks/limits.py").read_text())
    (value,) = (node.value for node in source.body if isinstance(node, ast.Assign) and node.targets[0].id == title)
    return {name for words in getattr(value, "keys", [value]) for name in words.value.split()}


def test_the_simulator_takes_apart_just_the_operators_that_torch_npu_does(tables):
    registered = {line.partition("(")[0] for line in tables["supported"] + tables["autograd"]}
    # The later wheels leave these two to torch, whose parts reach the same kernels.
    assert (listed("_TABLE") | listed("_WITHOUT_A_KERNEL")) - registered <= {"dropout", "gelu", "zeros_like"}
    assert listed("_LEFT_TO_TORCH") & registered == set()
    composites = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    kept_whole = registered & {name.removeprefix("aten::") for name in composites}
    copies = {"contiguous", "to.device", "to.dtype", "to.other"}
    assert kept_whole - listed("_KEPT_WHOLE") - copies == {"scaled_dot_product_attention"}


def test_torch_npu_has_what_we_call_on_it(wheel):
    exported = wheel.read("torch_npu/npu/__init__.py").decode().partition("__all__ = [")[2].partition("]")[0]
    source = "".join(
        path.read_text()
        for folder in ("common", "ascend_recipes", "tools", "recipes")
        for path in (ROOT / folder).rglob("*.py")
    )
    called = set(re.findall(r"(?:\bbackend|get_device_module\([\w.]+\)|getattr\(torch, [^)]+\))\.(\w+)", source))
    called -= {"backend_tokenizer"}
    assert "set_compile_mode" in called
    assert [name for name in sorted(called) if f'"{name}"' not in exported] == []


def test_hccl_counts_its_collectives_as_the_roll_call_asks(wheel):
    (header,) = (name for name in wheel.namelist() if name.endswith("/ProcessGroupHCCL.hpp"))
    assert "getSequenceNumberForGroup() override" in wheel.read(header).decode()
