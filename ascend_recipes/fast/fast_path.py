"""Deciding which fast paths serve a model exactly, and switching them on."""

from collections.abc import Mapping
from dataclasses import dataclass

from peft import PeftModel
from transformers import PreTrainedConfig, PreTrainedModel

from ascend_recipes.base import patches
from ascend_recipes.base.console import say
from ascend_recipes.devices.choices import OperatorChoices
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import attention, kernels, layers, lora, model_parts, piece_forward, variants
from ascend_recipes.fast.cards import backward_checks, cuda, npu
from ascend_recipes.fast.cards.operators import Operator, install_checked
from ascend_recipes.fast.families import FAMILIES


@dataclass(frozen=True)
class FastPath:
    """What is switched on. Packing includes shared prefixes; without it, sequences run one at a time."""

    packing: bool = False
    chunked_loss: bool = False
    fused_lora: bool = False
    operators: tuple[str, ...] = ()  # the card's own
    variants: tuple[str, ...] = ()  # of LoRA, which have a forward pass of ours
    padded_pieces: bool = False  # without packing, sequences of like length run together

    @property
    def names(self) -> list[str]:
        switches = {
            "packing": self.packing,
            "shared_prefixes": self.packing,
            "chunked_loss": self.chunked_loss,
            "fused_lora": self.fused_lora,
            "padded_pieces": self.padded_pieces,
        }
        return [*(name for name, is_on in switches.items() if is_on), *self.variants, *self.operators]


def enable(
    model: PreTrainedModel | PeftModel,
    longest: int,
    plain: bool = False,
    device: Device | None = None,
    choices: OperatorChoices | None = None,
    own: Mapping[str, Operator] | None = None,
    may_pad: bool = False,
) -> FastPath:
    """Switch on what is exact for this model on `device`, for sequences of up to `longest` tokens.

    It changes the model in place, so call it once the adapter is there. Calling it again does no harm. `choices` has
    what the run has timed on its card so far, and gains what is timed here. `own` are a family's operators for this
    device; on an NPU, they take the place of the usual ones. With `may_pad`, what can't be packed is padded.
    """
    model = model_parts.base_of(model)
    if plain or not _is_known(model_parts.config_of(model)):
        disable(model)
        model_type = model_parts.config_of(model).model_type
        unknown = f", because it is not known to be exact for {model_type} models. They run as stock code"
        why = " (--plain)" if plain else unknown
        say(f"Fast path: off{why}.")
        return FastPath()

    choices = choices or OperatorChoices()
    if device and device.type != "cpu":  # our own backward passes are checked on a card, as its operators are
        _choose_how_lora_adds(model, device, choices)
        fused_lora = backward_checks.lora_is_sound(model, device.own, device.dtype) and lora.fuse(model)
        piece_forward.accept_pieces(model, backward_checks.loss_is_sound(model, device.own, device.dtype))
    else:
        fused_lora = lora.fuse(model)
        piece_forward.accept_pieces(model)
    obstacle = _obstacle_to_packing(model_parts.config_of(model), longest)
    if not obstacle:
        attention.use_packed_attention(model)
        layers.use_lean_layers(model)
        if fused_lora:
            layers.join_projections(model)
    operators = _install_operators(model, device, choices, own) if device else ()

    lean = variants.use_lean_forwards(model)
    fast = FastPath(not obstacle, True, fused_lora, operators, lean, padded_pieces=may_pad and bool(obstacle))
    instead = "those of like length run in padded rows" if may_pad else "each is one forward pass"
    fallback = f" Samples are not packed, and {instead}, because {obstacle}." if obstacle else ""
    names = [name if name in operators else name.replace("_", " ") for name in fast.names]
    say(f"Fast path: {', '.join(names)}.{fallback}")
    return fast


def disable(model: PreTrainedModel | PeftModel) -> None:
    """Undo `enable`, so that the model runs as stock transformers and PEFT do."""
    model = model_parts.base_of(model)
    patches.restore_forwards(model)
    kernels.detach(model)
    if attention.is_packed(model):
        model_parts.of(model).decoder.set_attn_implementation("sdpa")


def predict_fast_path(config: PreTrainedConfig, longest: int, plain: bool = False) -> FastPath:
    """Return what `enable` will switch on, as far as the config tells."""
    is_known = _is_known(config) and not plain
    return FastPath(packing=is_known and not _obstacle_to_packing(config, longest), chunked_loss=is_known)


def _install_operators(
    model: PreTrainedModel, device: Device, choices: OperatorChoices, own: Mapping[str, Operator] | None
) -> tuple[str, ...]:
    if device.type == "npu":
        operators = npu.operators_for(model) if own is None else own
    elif device.type == "cuda" and attention.is_packed(model):  # CUDA's one operator is the packed attention
        operators = {**cuda.operators_for(device.dtype), **(own or {})}
    else:
        operators = own or {}
    return install_checked(model, device.own, device.dtype, operators, choices if device.type != "cpu" else None)


def _choose_how_lora_adds(model: PreTrainedModel, device: Device, choices: OperatorChoices) -> None:
    """On an NPU, time both ways of adding LoRA's update, and give the model the faster."""
    if device.type == "npu" and any(map(lora.is_plain_lora, model.modules())):
        benchmark = backward_checks.adding_benchmark(model, choices.tokens)
        adds = choices.is_faster("lora_adds_in_products", benchmark, device.own, device.dtype)
        kernels.attach(model).adds_in_products = adds


def _is_known(config: PreTrainedConfig) -> bool:
    """Whether the fast path computes this model's loss. With router logits, the stock loss has a second term."""
    return config.model_type in FAMILIES and not getattr(config, "output_router_logits", False)


def _obstacle_to_packing(config: PreTrainedConfig, longest: int) -> str | None:
    """Return why packing would change this model's results, or None."""
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - {"full_attention", "sliding_attention"}:
        return f"this model's {min(others)} layers would carry one sample's state into the next"
    window = getattr(config, "sliding_window", None)
    if window and window < longest and layer_types != {"full_attention"}:
        return f"this model's sliding window ({window:,} tokens) is shorter than the longest sample ({longest:,})"
    if (rope := config.rope_parameters["rope_type"]) in ("dynamic", "longrope"):
        return f"this model's {rope} position encoding changes with the longest sample of a forward pass"
    return None
