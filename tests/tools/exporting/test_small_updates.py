"""No merge or export keeps a result from which rounding has taken the update."""

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers import results, support, tiny
from tests.helpers.results import EXPORT, GGUF, MERGE, read
from tests.helpers.support import refusal, run_script


@pytest.fixture(scope="module")
def run_with_an_update_of(tmp_path_factory):
    """Makes a copy of a run on bf16 weights, with its update scaled to that share of the base's weights."""
    folder = tmp_path_factory.mktemp("small")
    base = tiny.save_model(folder / "base", **tiny.IN_WHOLE_BLOCKS, initializer_range=0.4)
    results.stock(base).bfloat16().save_pretrained(base)
    run = results.finished(base, folder, "lora", "--lora_alpha", 16, "--lora_rank", 16, rows=support.conversations(6))

    def scaled(share, into):
        copy = results.copied(run, into)
        weights = load_file(copy / "adapter_model.safetensors")
        for name in [name for name in weights if "lora_B" in name]:
            weights[name] *= share * 0.4 / (weights[name] @ weights[name.replace("lora_B", "lora_A")]).std()
        save_file(weights, copy / "adapter_model.safetensors")
        return copy

    return scaled


@pytest.mark.parametrize(("share", "dtype"), [(2e-2, "bfloat16"), (2e-3, "float16"), (2e-4, "float32")])
def test_a_merge_takes_as_many_digits_as_the_update_needs(share, dtype, run_with_an_update_of, tmp_path):
    run = run_with_an_update_of(share, tmp_path)
    run_script(MERGE, run, tmp_path / "out")
    assert read(tmp_path / "out/config.json")["dtype"] == dtype
    assert {one.dtype for one in load_file(tmp_path / "out/model.safetensors").values()} == {getattr(torch, dtype)}
    ids, adapted = torch.arange(5, 105).view(1, -1), results.stock(run)
    with torch.no_grad():
        want, got = adapted(ids).logits, results.stock(tmp_path / "out")(ids).logits
        with adapted.disable_adapter():
            assert (got - want).norm() < (adapted(ids).logits - want).norm() / 3


@pytest.mark.parametrize(("tool", "dtype"), [(MERGE, "bf16"), (GGUF, "f16"), (GGUF, "q8_0"), (EXPORT, "fp16")])
def test_a_named_dtype_that_loses_the_update_keeps_nothing(tool, dtype, run_with_an_update_of, tmp_path):
    said = refusal(tool, run_with_an_update_of(2e-4, tmp_path), tmp_path / "out", "--dtype", dtype)
    assert f"rounding to {dtype} loses much of it, so nothing was kept" in said
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("share", "kind"), [(2e-3, "F16"), (2e-4, "F32")])
def test_a_gguf_file_does_too_also_from_the_merged_model(share, kind, run_with_an_update_of, tmp_path):
    run = run_with_an_update_of(share, tmp_path)
    run_script(MERGE, run, tmp_path / "merged")
    for source in (run, tmp_path / "merged"):
        run_script(GGUF, source, out := tmp_path / f"{source.name}.gguf")
        matrices = [one for one in gguf.GGUFReader(out / "model.gguf").tensors if len(one.shape) == 2]
        assert {one.tensor_type.name for one in matrices} == {kind}
