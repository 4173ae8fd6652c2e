"""The peak of live tensor bytes in a real training step: on real tensors, or on fake ones for a model of any size."""

import contextlib
import copy
import weakref
from dataclasses import dataclass, field
from typing import ClassVar
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AutoModelForCausalLM

from ascend_recipes.data.batches.schedule import Action
from ascend_recipes.devices import quantize
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import fast_path, products, recompute
from ascend_recipes.memory.formulas import MemoryFormula, ModelShape, Setup
from ascend_recipes.memory.workload import Workload
from common.training.steps import TreeSteps
from tests.helpers.support import ZERO_CONFIGS


class LiveBytes(TorchDispatchMode):
    """Counts each storage that an operator returns inside the block, and those of `tensors`, until it dies."""

    def __init__(self, tensors=(), ignored=(), views_count=True):
        super().__init__()
        self.views_count = views_count  # of tensors from outside the block, such as a mapped file
        self.sizes, self.now, self.peak = {id(tensor.untyped_storage()): 0 for tensor in ignored}, 0, 0
        self._add(tensors)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        given = {id(t.untyped_storage()) for t in tree_leaves(args) if not self.views_count and torch.is_tensor(t)}
        self._add(t for t in tree_leaves(result) if torch.is_tensor(t) and id(t.untyped_storage()) not in given)
        return result

    def _add(self, tensors):
        for storage in (
            tensor.untyped_storage() for tensor in tensors if torch.is_tensor(tensor) and not tensor.is_meta
        ):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.now)

    def _free(self, key):
        self.now -= self.sizes.pop(key)


class Hollow(TorchDispatchMode):
    """Operators compute nothing. They return untouched memory, which costs none, in the shapes that fake tensors give.

    Asking those once for each kind of call is several times quicker than running on them.
    """

    known: ClassVar = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, operator._schema
        if (
            operator.is_view
            or torch.Tag.inplace_view in operator.tags
            or operator is torch.ops.aten._unsafe_view.default
        ):
            return operator(*args, **kwargs)
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if schema.is_mutable:
            return kwargs.get("out", args[0]) if schema.returns else None
        key = operator, _described(args), _described([*kwargs.items()])
        if key not in self.known:
            with FakeTensorMode():
                args, kwargs = tree_map_only(torch.Tensor, _like, (args, kwargs))
                self.known[key] = operator(*args, **kwargs)
        return _like(self.known[key])


def _described(value):
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else (type(value), value)


def _like(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_like, value))
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype) if torch.is_tensor(value) else value


@dataclass
class Case:
    config: object
    sequences: list  # of one step
    recomputed: int = 0
    precision: str = "bf16"
    targets: object = "all-linear"  # None trains every weight
    dropout: float = 0.05
    quantize: str = "none"
    plain: bool = False
    piece: int = 10**6
    # For a recipe with a fast path of its own.
    job: type = MemoryFormula
    builder: type = TreeSteps
    enable: object = fast_path.enable
    routed: object = None
    lora_options: dict = field(default_factory=dict)

    @property
    def device(self):
        return Device("cpu", "", self.precision)

    def _outline(self, quantized=False):
        quantize.import_without_the_hub()
        with torch.device("meta"):
            dtype = self.device.dtype if self.targets else torch.float32
            model = AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=dtype)
            if quantized:
                _use_4bit_layers(model, dtype)
            recompute.enable(model, self.recomputed)
            lora = LoraConfig(
                r=16, lora_alpha=32, lora_dropout=self.dropout, target_modules=self.targets, **self.lora_options
            )
            lora.target_parameters = self.routed
            return get_peft_model(model, lora) if self.targets else model

    def frozen_bytes(self):
        return ModelShape.of(self._outline()).frozen * self.device.dtype.itemsize

    def planned(self):
        shape, longest = ModelShape.of(self._outline()), max(map(len, self.sequences))
        job = self.job(shape, Workload.of([[self.sequences]], longest), self.device, zero_configs=ZERO_CONFIGS)
        return job.estimate(Setup(1, None, self.quantize, self.plain, longest, self.piece, self.recomputed)).peak

    def traced(self, fake=True):
        """Of a step's later pieces, which meet the gradients of the first, and of the update."""
        model = self._outline(self.quantize == "nf4").train()
        # A card has no oneDNN products, and they have no fake kernel.
        with Hollow() if fake else contextlib.nullcontext(), mock.patch.object(products, "_HAS_ONEDNN", False):
            tensors = _materialize(model)
            fast = self.enable(model, max(map(len, self.sequences)), self.plain)
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            optimizer = torch.optim.AdamW(trained, fused=True)
            with LiveBytes(tensors) as live:
                for weight in trained:
                    weight.grad = torch.zeros_like(weight)
                optimizer.step()
                walk = self.builder(fast, self.piece, even=True)([self.sequences]).walk
                with walk.freeing_its_store():
                    for visit in _telling(walk.visits) if fake and walk.store else walk.visits:
                        autocast = torch.autocast("cpu", self.device.dtype, enabled=self.precision != "fp32")
                        with torch.set_grad_enabled(visit.action is Action.TRAIN), autocast:
                            loss = model(**walk.pass_for(visit).inputs).loss
                        if loss.requires_grad:
                            loss.backward()
                optimizer.step()
        return live.peak


def _telling(visits):
    """The first visit, and the three at the far end of the first trunk. The others hold no more, and only take time."""
    turn = next(number for number, visit in enumerate(visits) if visit.action is Action.TRAIN)
    return [visit for number, visit in enumerate(visits) if number == 0 or turn - 1 <= number <= turn + 1]


def _use_4bit_layers(model, dtype):
    from bitsandbytes.nn import Linear4bit

    for name, old in list(model.model.layers.named_modules()):
        if isinstance(old, torch.nn.Linear):
            new = Linear4bit(old.in_features, old.out_features, False, dtype, False, "nf4")
            new.bias = old.bias
            model.model.layers.set_submodule(name, new)
    model.is_loaded_in_4bit = True


def _materialize(model):
    """Gives each tensor of a model without weights its bytes, and returns them all. Tied weights stay tied."""
    from bitsandbytes.functional import quantize_4bit

    made, scales = {}, []
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, old in ((name, old) for name, old in tensors.items() if old is not None):
                new = torch.full(old.shape, 0.01, dtype=old.dtype)
                if is_packed := type(old).__name__ == "Params4bit":
                    new, module.quant_state = quantize_4bit(
                        new.to(module.compute_dtype), blocksize=64, quant_type="nf4"
                    )
                    scales.append(module.quant_state.absmax)
                tensors[name] = made.setdefault(old, torch.nn.Parameter(new, old.requires_grad))
                if is_packed:
                    tensors[name].quant_state = module.quant_state
    return [*made.values(), *scales]
