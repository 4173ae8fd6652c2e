"""Qwen3 with LoRA. Each rank holds a share of every frozen matrix, and gathers a layer's while it runs.

The backward pass goes a layer at a time, and runs that layer again. So only each layer's input is kept.
"""

import functools
import math
from pathlib import Path
from typing import Any

import mindspore as ms
import ml_dtypes  # noqa: F401  # lets NumPy read bf16
import numpy as np
from mindspore import Tensor, mint, ops
from mindspore.mint.nn.functional import linear, silu
from safetensors import safe_open
from transformers import AutoConfig

from ascend_recipes.base.console import UserError
from ascend_recipes.base.fetching import model_checks, model_files
from ascend_recipes.data.batches.packing import Piece

from adapter import Adapter
from cluster import Cluster
from fused import Operators, pull_back

_CHUNK = 128  # positions whose logits exist at once
_EMBEDDING, _NORM, _HEAD = "model.embed_tokens", "model.norm", "lm_head"


def read_config(folder: str, vocabulary: int, longest: int) -> Any:
    """Return the model's config. Refuse a model that this recipe does not implement, or that does not suit the data."""
    with model_files.loading(folder):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.model_type != "qwen3":
        raise UserError(f"This recipe is for the dense Qwen3 models, and --model is a {config.model_type}. Give one.")
    usual = {"attention_bias": False, "attention_dropout": 0, "use_sliding_window": False, "hidden_act": "silu"}
    unusual = [name for name, value in usual.items() if getattr(config, name) != value]
    if config.rope_parameters["rope_type"] != "default":
        unusual.append("rope_scaling")
    if unusual:
        raise UserError(f"This recipe lacks the {unusual[0]} of {folder}. Give the maker's own files.")
    model_checks.require_suited(folder, config, vocabulary, longest)
    return config


def projections(config: Any) -> dict[str, tuple[int, int]]:
    """Return the numbers of outputs and inputs of each of a layer's linear maps."""
    hidden, inner = config.hidden_size, config.intermediate_size
    query, key = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    attention = {"q": (query, hidden), "k": (key, hidden), "v": (key, hidden), "o": (hidden, query)}
    mlp = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    blocks = {"self_attn": attention, "mlp": mlp}
    return {f"{block}.{name}_proj": shape for block, shapes in blocks.items() for name, shape in shapes.items()}


def shapes(config: Any) -> dict[str, tuple[int, ...]]:
    """Return the shape of every weight, by its name in the files."""
    hidden, table = (config.hidden_size,), (config.vocab_size, config.hidden_size)
    layer = {**projections(config), "input_layernorm": hidden, "post_attention_layernorm": hidden}
    layer |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (config.head_dim,))
    layers = {
        f"model.layers.{i}.{name}": shape for i in range(config.num_hidden_layers) for name, shape in layer.items()
    }
    return {_EMBEDDING: table, _NORM: hidden, **layers} | ({} if config.tie_word_embeddings else {_HEAD: table})


def weight_count(config: Any) -> int:
    return sum(map(math.prod, shapes(config).values()))


class Qwen3:
    """This rank's share of the frozen weights, and the forward and backward passes."""

    def __init__(self, config: Any, folder: str, adapter: Adapter, cluster: Cluster, operators: Operators) -> None:
        self.config, self.adapter, self._cluster, self._operators = config, adapter, cluster, operators
        self._shapes, self._norm = shapes(config), lambda x, weight: operators.norm(x, weight, config.rms_norm_eps)
        self.shares: dict[str, Tensor] = {}
        with model_files.loading(folder):
            for file in sorted(model_files.weight_files(Path(folder))):
                with safe_open(Path(folder, file), "np") as opened:
                    names = {key.removesuffix(".weight") for key in opened.keys()} & self._shapes.keys()  # noqa: SIM118
                    self.shares |= {name: self._share(name, opened.get_slice(f"{name}.weight")) for name in names}
            if missing := self._shapes.keys() - self.shares.keys():
                raise ValueError(f"it has no {min(missing)}")

    def _share(self, name: str, stored: Any) -> Tensor:
        """Read this rank's rows of a matrix, or the whole of a vector.

        The last ranks' rows are filled up with zeros, since all ranks must send as many.
        """
        shape = tuple(stored.get_shape())
        if shape != self._shapes[name]:
            raise ValueError(f"{name} does not have the shape that config.json gives")
        rank, ranks = (self._cluster.rank, self._cluster.ranks) if len(shape) == 2 else (0, 1)
        rows = np.zeros((math.ceil(shape[0] / ranks), *shape[1:]), np.float32)
        start, end = rank * len(rows), min(shape[0], (rank + 1) * len(rows))
        if end > start:
            rows[: end - start] = stored[start:end]
        return Tensor(rows).astype(self._cluster.dtype)

    def _whole(self, name: str) -> Tensor:
        """Return the whole weight `name`, gathered from all ranks if it is spread over them."""
        share, shape = self.shares[name], self._shapes[name]
        return share if share.shape == shape else self._cluster.join(share)[: shape[0]]

    def run(self, piece: Piece, weight: float | None = None, step: int = 0) -> tuple[Tensor, Tensor | None]:
        """Return the piece's summed loss and, if `weight` is given, the adapter's gradient of `weight` times that."""
        layer = functools.partial(self._layer, piece, self._angles(piece), None if weight is None else step)
        x, inputs = ops.gather(self._whole(_EMBEDDING), Tensor(piece.input_ids), 0), []
        for number in range(self.config.num_hidden_layers):
            if weight is not None:
                inputs.append(x)
            x = layer(number, self._gather(number), x, self.adapter.weights[number])
        loss, upstream = self._loss(x, piece, weight)
        rows = []
        while inputs:
            number, given = len(inputs) - 1, (inputs[-1], self.adapter.weights[len(inputs) - 1])
            upstream, row = pull_back(functools.partial(layer, number, self._gather(number)), given, upstream)
            rows.append(row.reshape(1, -1))
            inputs.pop()
        return loss, mint.cat(rows[::-1]) if rows else None

    def _gather(self, number: int) -> dict[str, Tensor]:
        """Return the whole weights of layer `number`, by their names within the layer."""
        prefix = f"model.layers.{number}."
        return {name.removeprefix(prefix): self._whole(name) for name in self._shapes if name.startswith(prefix)}

    def _angles(self, piece: Piece) -> list[Tensor]:
        """Return the rotary embedding's cosines and signed sines at the piece's positions."""
        size, base = self.config.head_dim, self.config.rope_parameters["rope_theta"]
        frequencies = np.float32(base ** -(np.arange(0, size, 2) / size))
        angles = np.array(piece.position_ids, np.float32)[:, None, None] * frequencies
        cos, sin = np.cos(angles), np.sin(angles)
        return [Tensor(np.concatenate(both, -1)).astype(self._cluster.dtype) for both in ((cos, cos), (-sin, sin))]

    def _layer(
        self, piece: Piece, angles: list[Tensor], step: int | None, number: int, weights: dict, x: Tensor, row: Tensor
    ) -> Tensor:
        """Return one decoder layer's output. `row` has its LoRA weights, and a `step` of None turns dropout off."""
        adapter, lora, tokens = self.adapter, self.adapter.matrices(row, x.dtype), x.shape[0]
        numbers = np.array(piece.input_ids) + 31 * np.array(piece.position_ids)

        def project(name: str, x: Tensor) -> Tensor:
            result = linear(x, weights[name])
            if name not in adapter.targets:
                return result
            kept = x if step is None else adapter.drop(x, numbers, step, number, adapter.targets.index(name))
            return result + linear(linear(kept, lora[f"{name}.lora_A"]) * adapter.scaling, lora[f"{name}.lora_B"])

        def rotate(name: str, x: Tensor) -> Tensor:
            x = self._norm(x, weights[name])
            return x * angles[0] + mint.cat(mint.chunk(x, 2, -1)[::-1], -1) * angles[1]

        normed = self._norm(x, weights["input_layernorm"])
        query, key, value = (
            project(f"self_attn.{n}_proj", normed).reshape(tokens, -1, self.config.head_dim) for n in "qkv"
        )
        query, key = rotate("self_attn.q_norm", query), rotate("self_attn.k_norm", key)
        if piece.key_lengths != piece.query_lengths:
            key, value = _take(key, piece.key_index), _take(value, piece.key_index)
        x = x + project("self_attn.o_proj", self._operators.attention(query, key, value, piece).reshape(tokens, -1))
        normed = self._norm(x, weights["post_attention_layernorm"])
        return x + project("mlp.down_proj", silu(project("mlp.gate_proj", normed)) * project("mlp.up_proj", normed))

    def _loss(self, x: Tensor, piece: Piece, weight: float | None) -> tuple[Tensor, Tensor | None]:
        """Return the summed loss and, if `weight` is given, the gradient of `weight` times that with respect to `x`.

        The logits of one chunk are gone before those of the next are made.
        """
        head = self._whole(_EMBEDDING if self.config.tie_word_embeddings else _HEAD)

        def summed(rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
            logits = linear(self._norm(rows, self.shares[_NORM]), head).astype(ms.float32)
            loss = -mint.gather(ops.log_softmax(logits), 1, targets).sum()
            return loss * (weight or 0.0), loss

        total, gradients = Tensor(0.0, ms.float32), list[Tensor]()
        for start in range(0, len(piece.targets), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            rows, targets = ops.gather(x, Tensor(piece.sources[chunk]), 0), Tensor(piece.targets[chunk]).reshape(-1, 1)
            if weight is None:
                total += summed(rows, targets)[1]
            else:
                (_, loss), gradient = ms.value_and_grad(summed, has_aux=True)(rows, targets)
                total, gradients = total + loss, [*gradients, gradient]
        if weight is None:
            return total, None
        return total, pull_back(lambda x: _take(x, piece.sources), (x,), mint.cat(gradients))[0]


def _take(x: Tensor, index: list[int]) -> Tensor:
    """Return these rows of `x`, taken in fp32, since the gradients of a row that is taken many times add up."""
    return ops.gather(x.astype(ms.float32), Tensor(index), 0).astype(x.dtype)
