"""The bytes of tensors that a run holds, by formula. The tests hold it against traced and real runs."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel

from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import fast_path, loss, model_parts, recompute
from ascend_recipes.fast.attention import CPU_TAKES_GROUPED_HEADS
from ascend_recipes.fast.families import FAMILIES, WITH_LEAN_LAYER, LayerKind
from ascend_recipes.memory.pictures import TowerShape
from ascend_recipes.memory.sharding import ShardingConfigs
from ascend_recipes.memory.workload import PassSize, Workload

_WIDTHS = {"nf4": 0.5 + 4 / 64, "int8": 1.0}  # bytes a weight; NF4 has an fp32 scale for each block of 64


@dataclass(frozen=True)
class ModelShape:
    """A model's sizes, in numbers of weights or of features."""

    config: Any
    layers: int
    frozen: int
    trained: int
    in_a_layer: int
    quantizable: int
    largest_matrix: int  # inside a layer
    has_trained_head: bool
    adapted: dict[str, tuple[int, int]]  # a layer's projections with LoRA: the width of the input, and the rank
    dropout: float
    experts: int = 0  # weights of the routed ones, which are stacked and never quantised
    expert_count: int = 0  # in a layer
    dora_outputs: int = 0  # the widths of a layer's DoRA projections, summed
    has_new_tokens: bool = False  # which are the only rows of the head that are trained
    tower: TowerShape | None = field(default=None, repr=False)  # which none of the other fields counts

    @classmethod
    def of(cls, model: PreTrainedModel) -> "ModelShape":
        """Measure a model. One without weights will do."""
        layers = recompute.layers(model) or [model]
        matrices = [m.weight for layer in layers for m in layer.modules() if isinstance(m, torch.nn.Linear)]
        sizes = [weight.numel() for weight in matrices if not weight.requires_grad]
        adapted = {name.split(".")[-1]: m for name, m in layers[-1].named_modules() if isinstance(m, LoraLayer)}
        dropouts = [getattr(dropout, "p", 0) for m in adapted.values() for dropout in m.lora_dropout.values()]
        stacked = [weight for name, weight in model.named_parameters() if ".experts." in name and weight.dim() == 3]
        return cls(
            config=model.config.get_text_config(),
            layers=len(layers),
            frozen=sum(weight.numel() for weight in model.parameters() if not weight.requires_grad),
            trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            in_a_layer=sum(weight.numel() for weight in layers[-1].parameters()),
            quantizable=sum(sizes),
            largest_matrix=max(sizes, default=0),
            has_trained_head=any(weight.requires_grad for weight in model_parts.of(model).head.parameters()),
            adapted={name: (m.in_features, sum(m.r.values())) for name, m in adapted.items()},
            dropout=max(dropouts, default=0),
            experts=sum(weight.numel() for weight in stacked),
            expert_count=max(map(len, stacked), default=0),
            dora_outputs=sum(m.out_features for m in adapted.values() if getattr(m, "lora_magnitude_vector", None)),
            has_new_tokens=hasattr(model_parts.of(model).head, "token_adapter"),
            tower=getattr(model, "tower_shape", None),
        )

    def frozen_bytes(self, width: int, quantize: str) -> float:
        """Return the size of the frozen weights. `width` is the bytes of a weight that is not quantised."""
        return self.frozen * float(width) - self.quantizable * (width - _WIDTHS.get(quantize, width))

    def tower_bytes(self, width: int) -> int:
        return width * self.tower.weights if self.tower else 0

    @property
    def widths(self) -> tuple[int, int, int, int]:
        """The widths of the hidden state, all queries, all keys, and the inside of the MLP."""
        hidden, heads = self.config.hidden_size, self.config.num_attention_heads
        size = getattr(self.config, "head_dim", None) or hidden // heads
        key_heads = getattr(self.config, "num_key_value_heads", None) or heads
        inner = getattr(self.config, "intermediate_size", None) or 4 * hidden
        return hidden, heads * size, key_heads * size, inner if isinstance(inner, int) else max(inner)

    @property
    def keys_and_values(self) -> int:
        """The width of one token's keys and values in a layer. A latent head has them for every query head."""
        config = self.config
        if hasattr(config, "v_head_dim"):
            return config.num_attention_heads * (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
        return 2 * self.widths[2]


@dataclass(frozen=True)
class Setup:
    """What a user can change to make a run fit, under the names of the flags."""

    cards: int
    deepspeed: str | None
    quantize: str
    plain: bool
    max_length: int
    micro_batch_tokens: int
    recompute: int
    held_tokens: int = 0  # of a trunk, whose activations wait for its leaves. No flag sets it


@dataclass(frozen=True)
class Estimate:
    """The bytes on one card. Each part is at its own largest, and they don't all peak together."""

    parts: dict[str, int]
    peak: int
    offloaded: int  # to the host


@dataclass(frozen=True)
class Layer:
    """Bytes of one layer's activations in the largest pass."""

    input: float
    kept: float  # for the backward pass, unless it is recomputed
    spare: float  # more, at the worst moment of the backward pass
    skipped: float = 0  # less, in the last layer


@dataclass(frozen=True)
class MemoryFormula:
    """Estimates the memory of one model on one workload and device.

    A family whose layers or passes are of another kind overrides `layer`, `largest_pass` or `score_bytes`.
    """

    shape: ModelShape
    workload: Workload
    device: Device
    optimizer: str = "adamw_torch_fused"
    zero_configs: ShardingConfigs = field(compare=False, kw_only=True)
    families: ClassVar[tuple[str, ...]] = WITH_LEAN_LAYER  # those that `layer` describes
    takes_deepspeed: ClassVar[bool] = True
    other_remedies: ClassVar[str] = ""  # a sentence on the recipe's own flags, for a run that does not fit

    def path(self, setup: Setup) -> fast_path.FastPath:
        return fast_path.predict_fast_path(self.shape.config, min(self.workload.longest, setup.max_length), setup.plain)

    def largest_pass(self, setup: Setup) -> PassSize:
        piece = setup.micro_batch_tokens if self.path(setup).packing else 0
        return self.workload.largest_pass(piece, setup.max_length)

    def layer(self, setup: Setup) -> Layer:
        return _layer(self, setup)

    def mask_bytes(self, is_fused: bool) -> float:
        """Return the bytes of LoRA's dropout mask for each feature of an input."""
        return {"npu": 1 / 8, "cuda": 1, "cpu": 1 if is_fused else 4}[self.device.type] if self.shape.dropout else 0

    def score_bytes(self, setup: Setup) -> tuple[float, float]:
        """Return the bytes of attention's scores: those that a layer keeps, and those that come and go."""
        _, query, key, _ = self.shape.widths
        # Stock attention passes grouped heads on, where ours repeats them.
        falls_back = _lacks_grouped_heads(self.device) and key < query and not self.path(setup).packing
        is_square = falls_back or not self.device.has_fused_attention
        keys = min(self.workload.longest, setup.max_length) if is_square else 0
        scores = 4 * self.shape.config.num_attention_heads * self.largest_pass(setup).computed * keys  # in fp32
        return scores, 2 * scores

    def estimate(self, setup: Setup) -> Estimate:
        state = _state(self, setup)
        kept, in_backward = _activations(self, setup)
        logits, stored = _loss(self, setup), _stored(self, setup)
        has_mask = self.device.type == "npu" and self.device.has_fused_attention and self.path(setup).packing
        mask = 2048**2 if has_mask else 0
        # The head's gradient is sent to the host once the logits are gone, and while all activations are still kept.
        sending = max(kept + state.sent_gradient, in_backward) + state.while_sending
        in_a_pass = state.in_a_pass + stored + max(kept + logits, sending)
        tower, running, features = _pictures(self, setup)
        held = kept * setup.held_tokens / (self.largest_pass(setup).computed + setup.held_tokens)
        in_a_pass = max(in_a_pass + features, state.in_a_pass + stored + held + running)
        parts = {
            "weights": state.weights,
            **({"tower": tower + max(running, features)} if tower else {}),
            "gradients": state.gradients,
            "optimizer": state.optimizer,
            "activations": stored + max(kept, in_backward),
            "loss": logits,
            "buffers": mask + max(state.in_a_pass + state.while_sending, state.in_the_update),
        }
        always = state.weights + tower + state.gradients + state.optimizer + mask
        peak = always + max(in_a_pass, state.in_the_update)
        return Estimate({name: int(size) for name, size in parts.items()}, int(peak), int(state.offloaded))


@dataclass
class _State:
    weights: float
    gradients: float
    optimizer: float
    in_a_pass: float = 0  # buffers, while a piece runs
    in_the_update: float = 0
    offloaded: float = 0
    sent_gradient: float = 0  # the largest that goes to the host in one piece
    while_sending: float = 0  # its copies


def _state(formula: MemoryFormula, setup: Setup) -> _State:
    """Return the bytes that do not depend on the tokens: weights, gradients, optimizer state and their buffers."""
    shape, width = formula.shape, formula.device.dtype.itemsize
    frozen, unpacked, trained = shape.frozen_bytes(width, setup.quantize), 0, shape.trained
    if setup.quantize != "none":
        # One matrix is unpacked at a time. An NPU's NF4 goes by way of int32 codes and fp32 values.
        on_the_way = 6 if formula.device.type == "npu" and setup.quantize == "nf4" else 0
        unpacked = shape.largest_matrix * (width + on_the_way)
        if on_the_way and setup.recompute and not setup.plain:  # a recomputed layer keeps its weights unpacked
            unpacked += width * (shape.quantizable // shape.layers - shape.largest_matrix)
    moments = 0 if formula.optimizer in ("sgd", "adafactor") else 2 if "8bit" in formula.optimizer else 8
    scratch = 4 if formula.optimizer == "adamw_torch" else 0
    if not setup.deepspeed:
        gradients = 4 * trained * (2 if setup.cards > 1 else 1)  # and DDP's buckets
        rounded = 2 * trained if width == 2 and not frozen else 0  # autocast's copy of fp32 weights
        return _State(frozen + 4 * trained, gradients, moments * trained, unpacked + rounded, scratch * trained)

    config, share = formula.zero_configs.sharding(setup.deepspeed, shape.config.hidden_size), trained / setup.cards
    masters = 0 if config.stage == 3 and width == 4 and not config.offloads_optimizer else 4
    state = _State(frozen + width * trained, width * share, (masters + moments) * share, unpacked)
    # Gradients that are yet to be sent. An adapter's wait for the end of the step.
    state.in_a_pass += width * config.bucket
    if frozen:
        state.in_a_pass += 4 * trained
    elif config.stage == 1:
        state.in_a_pass += width * trained
    largest = max(shape.in_a_layer, shape.config.vocab_size * shape.config.hidden_size)
    if config.stage < 3:
        widened = 4 if width < 4 else 0
        state.in_the_update = (width + widened + scratch) * share  # the gradients in one row, then in fp32
        if config.offloads_optimizer and not frozen:
            state.sent_gradient, state.while_sending = width * largest, (width + 4) * largest
    else:
        state.in_a_pass += min(state.weights, width * (largest + config.prefetch + config.live / 2))  # gathered
        state.in_the_update = width * config.bucket + (masters + scratch) * min(share, config.group + largest)
        state.weights /= setup.cards
    if config.offloads_optimizer:
        state.offloaded = state.optimizer + (4 + 2 * width) * share  # gradients in fp32, and buffers for the way
        state.optimizer = state.gradients = state.in_the_update = 0
    if config.offloads_weights:
        state.offloaded, state.weights = state.offloaded + state.weights, 0
    return state


def _pictures(formula: MemoryFormula, setup: Setup) -> tuple[float, float, float]:
    """Return the bytes of the tower's weights, of its run on the largest picture, and of a pass's features."""
    shape, device = formula.shape, formula.device
    if not shape.tower:
        return 0, 0, 0
    width, largest = device.dtype.itemsize, formula.workload.pictures.largest
    features = shape.tower.levels * formula.largest_pass(setup).computed * shape.config.hidden_size * width
    return (
        shape.tower_bytes(width),
        shape.tower.bytes_while_running(largest, width, device.has_fused_attention),
        features,
    )


def _activations(formula: MemoryFormula, setup: Setup) -> tuple[float, float]:
    """Return the activations at the end of the forward pass, and at the worst moment of the backward one."""
    layer, others = formula.layer(setup), formula.shape.layers - setup.recompute
    inputs = setup.recompute * layer.input
    kept = inputs + others * layer.kept - (layer.skipped if others else 0)
    kept += kept * setup.held_tokens / formula.largest_pass(setup).computed
    return kept, max(kept, inputs + layer.kept) + max(layer.spare, _attending_to_a_trunk(formula, setup))


def _stored(formula: MemoryFormula, setup: Setup) -> float:
    """Return the bytes of a trunk's keys and values, of their gradients in fp32, and of a CPU's masks over them."""
    work, width = formula.largest_pass(setup), formula.device.dtype.itemsize
    if not work.trunk:
        return 0
    path = work.trunk + work.computed
    mask = work.computed * path * width if formula.device.type == "cpu" and work.trunk > work.computed else 0
    held = work.trunk + min(work.trunk, work.computed)
    return formula.shape.layers * formula.shape.keys_and_values * (width * held + 4 * work.trunk) + mask


def _attending_to_a_trunk(formula: MemoryFormula, setup: Setup) -> float:
    """Return the bytes that attention's backward pass takes for one layer's stored keys and values."""
    work, width = formula.largest_pass(setup), formula.device.dtype.itemsize
    copies = 3 if work.segments > 1 else 1  # their gradient; among segments, also a copy and its gradient
    each = formula.shape.keys_and_values * (copies * width + 4)  # and a workspace in fp32
    if formula.device.type == "cuda":
        each += 2 * width * formula.shape.widths[1]  # the gradients for every query head
    return work.trunk * each


def _layer(formula: MemoryFormula, setup: Setup) -> Layer:
    shape, work, width = formula.shape, formula.largest_pass(setup), formula.device.dtype.itemsize
    hidden, query, key, inner = shape.widths
    is_lean = formula.path(setup).packing and shape.config.model_type in WITH_LEAN_LAYER
    is_full, adapted = not shape.frozen, shape.adapted
    stream = 4 if is_full and not setup.deepspeed else width  # between layers, as wide as the weights

    def if_trained(features: float, *projections: str) -> float:
        """Count the input of these projections only if one is trained, since a frozen one does not keep it."""
        return features if is_full or any(f"{name}_proj" in adapted for name in projections) else 0

    # Bytes that are kept for each token, by the attention's half of the layer and by the MLP's.
    head_norms = query + key if FAMILIES.get(shape.config.model_type, LayerKind()).has_head_norms else 0
    attention: float = stream * hidden + width * (head_norms + 2 * query)
    mlp: float = stream * hidden + width * 2 * inner
    if is_lean or is_full:
        is_cast = stream > width  # autocast then makes a copy of the input for each projection
        attention += width * if_trained(hidden, "q", "k", "v") * (3 if is_cast else 1)
        mlp += width * (if_trained(hidden, "gate", "up") * (2 if is_cast else 1) + if_trained(inner, "down"))
    if is_lean and formula.device.type == "cpu":
        mlp += width * if_trained(query, "o")  # the segments, joined
    if not is_lean:  # stock norms keep fp32 copies, the MLP its activation, and each LoRA its own input
        attention += (4 if is_full else 4 - stream) * (2 * hidden + head_norms)
        mlp += width * (inner + sum(inputs for inputs, _ in adapted.values()))
    mask = formula.mask_bytes(is_fused=formula.path(setup).chunked_loss)
    mlp += sum(inputs * mask + rank * width for inputs, rank in adapted.values())
    repeats_keys = _lacks_grouped_heads(formula.device) and formula.path(setup).packing  # for every query head
    keys = query * max(work.keys, work.trunk + work.computed) if repeats_keys else key * work.keys
    layer = work.computed * (attention + mlp) + 2 * width * keys
    spare = work.computed * (width * (3 * inner - if_trained(inner, "down") + query) + 2 * stream * hidden)
    if formula.device.type == "cuda" and formula.path(setup).packing:
        # FlashAttention's backward sums the queries' gradient in fp32, with each segment padded to a tile, and makes
        # the gradients of keys and values for every query head. The MLP's spare tensors are gone by then.
        spare = max(spare, query * (4 * (work.computed + 128 * work.segments) + 2 * width * work.keys))
    kept_scores, spare_scores = formula.score_bytes(setup)
    for_each_token, kept_weights, spare_weights = _dora(formula, setup)
    mlp, layer = mlp + for_each_token, layer + work.computed * for_each_token + kept_weights
    spare += spare_weights
    # In the last layer, the output projection and the MLP run only at positions that predict a target.
    skips = is_lean and not if_trained(shape.dropout, "o", "gate", "up", "down")
    skipped = (work.computed - work.supervised) * mlp if skips else 0
    return Layer(work.computed * hidden * stream, layer + kept_scores, spare + spare_scores, skipped)


def _dora(formula: MemoryFormula, setup: Setup) -> tuple[float, float, float]:
    """Return the bytes that DoRA adds to a layer: kept for each token, kept of weights, and of weights that pass."""
    shape, width = formula.shape, formula.device.dtype.itemsize
    if not shape.dora_outputs:
        return 0, 0, 0
    inputs = [inputs for inputs, _ in shape.adapted.values()]
    if formula.path(setup).chunked_loss:
        return width * (shape.dora_outputs + (sum(inputs) if shape.dropout else 0)), 0, 4 * shape.largest_matrix
    # PEFT's own builds an identity matrix and the updated weight and, under dropout, keeps a copy of the weight.
    kept_weights = width * shape.in_a_layer if shape.dropout and (width < 4 or setup.quantize != "none") else 0
    return 2 * width * shape.dora_outputs, kept_weights, (4 + width) * max(inputs) ** 2 + 12 * shape.largest_matrix


def _lacks_grouped_heads(device: Device) -> bool:
    """Whether the device's attention takes grouped heads only by keeping the square matrix."""
    if device.type == "cpu":
        return not CPU_TAKES_GROUPED_HEADS
    # FlashAttention has no fp32, and a card that trains in fp16 is as a rule too old for it.
    return device.type == "cuda" and device.precision != "bf16"


def _loss(formula: MemoryFormula, setup: Setup) -> float:
    """Return the bytes of the logits and their gradients."""
    shape, work, width = formula.shape, formula.largest_pass(setup), formula.device.dtype.itemsize
    vocabulary, hidden = shape.config.vocab_size, shape.config.hidden_size
    if not formula.path(setup).chunked_loss:
        copies = 3 * width * vocabulary * hidden if shape.has_new_tokens else 0  # PEFT's, and their gradients
        return copies + work.computed * (vocabulary * 12 + hidden * 8)  # log-probabilities and two gradients, in fp32
    at_once = not shape.has_trained_head and formula.device.precision != "fp16"
    positions = loss.chunk_size(formula.device.type, at_once)
    rows, chunk = work.supervised * hidden * (2 * width + 4), min(positions, work.supervised) * vocabulary
    if at_once:
        return rows + chunk * (4 + width if width < 4 else 4)
    trains_all_rows = shape.has_trained_head and not shape.has_new_tokens
    head = width * vocabulary * hidden if trains_all_rows else 0  # one chunk's gradient
    earlier_chunks = head if work.supervised > positions else 0
    return rows + earlier_chunks + max(12 * chunk, width * chunk + head)
