"""A decoder as one ONNX graph with a key-value cache, and its check in onnxruntime."""

import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor
from transformers import DynamicCache

from ascend_recipes.base.console import UserError

OPSET = 17  # ATC reads 11 to 18
INPUTS = ["input_ids", "attention_mask", "position_ids"]
_HIDDEN = -3e4  # added to a score, and finite in fp16 too
_STEPS = (7, 1, 1, 3)  # tokens: a prompt, two of an answer, and a few at once


def cache_names(config: Any, prefix: str = "past_key_values") -> list[str]:
    """Return the graph's names for each layer's cached keys and values."""
    return [f"{prefix}.{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]


def cache_shape(config: Any, batch: Any, length: Any) -> tuple[Any, ...]:
    """Return the shape of one layer's cached keys, which is also that of its values."""
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return batch, config.num_key_value_heads, length, size


class _Flat(torch.nn.Module):
    """Wraps a model so that it takes and returns only tensors. It builds the mask itself, in plain operators."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor, mask: Tensor, positions: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = DynamicCache()
        for layer, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, layer)
        keys = torch.arange(mask.shape[1])
        seen = (keys <= keys[past[0].shape[2] :, None]) & (mask[:, None, None] > 0)
        bias = (1 - seen.to(past[0].dtype)) * _HIDDEN
        logits = self.model(
            ids, attention_mask=bias, position_ids=positions, past_key_values=cache, use_cache=True
        ).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


@torch.no_grad()
def export(model: Any, path: Path) -> None:
    """Write `model` to `path` as an ONNX graph whose batch size and lengths are dynamic."""
    model.set_attn_implementation("eager")
    past, present = cache_names(model.config), cache_names(model.config, "present")
    axes = {name: {0: "batch", 1: "total" if name == "attention_mask" else "new"} for name in (*INPUTS, "logits")}
    axes |= {name: {0: "batch", 2: "past" if name in past else "total"} for name in past + present}
    ids, cache = torch.ones(2, 3, dtype=torch.long), torch.zeros(cache_shape(model.config, 2, 2), dtype=model.dtype)
    example = (ids, torch.ones(2, 5, dtype=torch.long), ids + 1, *(cache.clone() for _ in past))
    scratch = path.parent / "traced"
    scratch.mkdir()
    with warnings.catch_warnings(action="ignore"):  # the newer exporter is far slower, and can't write this opset
        torch.onnx.export(
            _Flat(model).eval(),
            example,
            str(scratch / path.name),
            input_names=INPUTS + past,
            output_names=["logits", *present],
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,
            do_constant_folding=False,
        )
    _gather(scratch / path.name, path)
    shutil.rmtree(scratch)


def _gather(source: Path, path: Path) -> None:
    """Write the graph at `source` to `path`, with its external tensors joined in one file.

    Above 2 GB, torch writes a file for each tensor.
    """
    graph = onnx.load(source, load_external_data=False)
    if (opsets := [(one.domain, one.version) for one in graph.opset_import]) != [("", OPSET)]:
        raise UserError(f"This torch wrote the opsets {opsets}, which ATC may not read. Use a torch from 2.7 to 2.13.")
    data = path.with_name(f"{path.name}.data")
    for tensor in filter(onnx.external_data_helper.uses_external_data, _tensors(graph)):
        part = source.with_name(onnx.external_data_helper.ExternalDataInfo(tensor).location)
        with data.open("ab") as out, part.open("rb") as file:
            place = {"location": data.name, "offset": out.tell(), "length": part.stat().st_size}
            shutil.copyfileobj(file, out)
            out.write(bytes(-out.tell() % 4096))  # so that the next one can be memory-mapped
        part.unlink()
        del tensor.external_data[:]
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(graph.SerializeToString())


def _tensors(graph: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the graph's weights and the constants in its nodes."""
    yield from graph.graph.initializer
    yield from (value.t for node in graph.graph.node for value in node.attribute if value.HasField("t"))


def probe(config: Any) -> Tensor:
    """Return the token ids to check the graph with: random, and the same every time."""
    return torch.randint(config.vocab_size, (2, sum(_STEPS)), generator=torch.Generator().manual_seed(0))


def gaps(path: Path, config: Any, ids: Tensor, want: Tensor) -> dict[str, float]:
    """Return the largest error of a logit, relative to the largest logit, in prefill and in decoding.

    `want` holds PyTorch's logits, for `ids` in one pass.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    found = {"prefill": 0.0, "decoding": 0.0}
    for padding in (0, 1):  # ATC takes no empty tensor, so there the cache starts with one masked position
        past = [np.ones(cache_shape(config, len(ids), padding), want.numpy().dtype)] * len(cache_names(config))
        for end, length in zip(np.cumsum(_STEPS), _STEPS, strict=True):
            mask = np.tile([0] * padding + [1] * end, (len(ids), 1))
            positions = np.tile(np.arange(end - length, end), (len(ids), 1))
            inputs = [ids[:, end - length : end].numpy(), mask, positions]
            logits, *past = session.run(None, dict(zip(INPUTS + cache_names(config), inputs + past, strict=True)))
            error = (torch.from_numpy(logits).float() - want[:, end - length : end]).abs().max() / want.abs().max()
            stage = "prefill" if end == length else "decoding"
            found[stage] = max(found[stage], float(error.nan_to_num(torch.inf)))
    return found
