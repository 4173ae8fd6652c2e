"""A model's weights in a GGUF file. One tensor is in memory at a time."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from ascend_recipes.base.console import UserError
from ascend_recipes.base.progress_bar import ProgressBar

from _exporting.tuned import TunedWeights
from _exporting.weight_files import HEAD
from _gguf import architecture

_AT_ONCE = 2**22  # weights that are converted together
_FILE_TYPES = {
    "f32": gguf.LlamaFileType.ALL_F32,
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}


@dataclass(frozen=True)
class Planned:
    name: str  # llama.cpp's
    shape: tuple[int, ...]
    kind: Kind
    make: Callable[[], Tensor]

    @property
    def bytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))


def plan(weights: TunedWeights, config: Any, dtype: str) -> list[Planned]:
    """Return the file's tensors, none of which is read yet."""
    family = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config.model_type)
    names, planned = gguf.get_tensor_name_map(family, config.num_hidden_layers), []
    for name in weights.names:
        is_the_tied_head = name == HEAD and config.tie_word_embeddings and not weights.unties
        if is_the_tied_head or name.endswith(".inv_freq"):
            continue
        whole_name = name if name.startswith(("model.", "lm_head.")) else f"model.{name}"
        if not (theirs := names.get_name(whole_name, try_suffixes=(".weight", ".bias"))):
            raise architecture.refusal(f"one with a weight named {name}")
        shape = weights.shape(name)
        planned.append(Planned(theirs, shape, _kind(shape, dtype), functools.partial(_laid_out, weights, name, config)))
    if (divisors := architecture.frequency_divisors(config)) is not None:
        planned.append(Planned("rope_freqs.weight", tuple(divisors.shape), Kind.F32, divisors.clone))
    return planned


def write(writer: gguf.GGUFWriter, path: Path, planned: list[Planned], dtype: str) -> None:
    """Write the whole file: what the writer has been told, the list of tensors, and then their contents."""
    writer.add_file_type(_FILE_TYPES[dtype])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for one in planned:
        writer.add_tensor_info(one.name, one.shape, np.dtype(np.float32), one.bytes, raw_dtype=one.kind)
    try:
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # The writer would need each converted tensor whole.
    with path.open("ab") as file:
        for one in ProgressBar(planned, "Writing", unit="tensor"):
            writer.write_padding(file, file.tell())
            _write_tensor(file, one)
        writer.write_padding(file, file.tell())


def rounded(weight: Tensor, dtype: str) -> Tensor:
    """Return the numbers that a file of that type would hold for a weight."""
    kind = _kind(tuple(weight.shape), dtype)
    if kind != Kind.Q8_0:
        return weight.half() if kind == Kind.F16 else weight
    result = torch.empty(weight.shape)
    for rows, place in zip(_in_parts(weight), _in_parts(result), strict=True):
        place.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(rows.float().numpy(), kind), kind)))
    return result


def _in_parts(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, _AT_ONCE // weight[0].numel()))


def _kind(shape: tuple[int, ...], dtype: str) -> Kind:
    """Return a tensor's type in the file. Vectors stay in fp32, and only rows of whole blocks can be quantised."""
    if len(shape) == 1 or dtype == "f32":
        return Kind.F32
    block, _ = gguf.GGML_QUANT_SIZES[Kind.Q8_0]
    return Kind.Q8_0 if dtype == "q8_0" and shape[-1] % block == 0 else Kind.F16


def _laid_out(weights: TunedWeights, name: str, config: Any) -> Tensor:
    """Return a weight as llama.cpp wants it. In a Llama head, it rotates neighbours, where transformers has halves."""
    weight = weights.unrounded(name)
    if config.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
        halves = weight.unflatten(0, (-1, 2, architecture.head_size(config) // 2))
        return halves.transpose(1, 2).reshape(weight.shape)
    return weight


def _write_tensor(file: BinaryIO, planned: Planned) -> None:
    weight = planned.make()
    largest = torch.finfo(torch.float16 if planned.kind == Kind.F16 else torch.float32).max
    for rows in _in_parts(weight):
        if not rows.abs().max() <= largest:
            raise UserError(f"{planned.name} is not all numbers in {planned.kind.name}. A weight file may be damaged.")
        converted = (
            rows.half().numpy() if planned.kind == Kind.F16 else gguf.quantize(rows.float().numpy(), planned.kind)
        )
        file.write(converted.tobytes())
