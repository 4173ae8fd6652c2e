"""Some seconds that tell whether this card can train at all. It needs no data and no download.

bash run.sh --probe
"""

import common.preflight  # noqa: F401

# isort: split
import contextlib
import copy
import io
from array import array

import torch
from peft import LoraConfig, get_peft_model
from transformers import Qwen2Config

from ascend_recipes.base import console
from ascend_recipes.base.commands import tool
from ascend_recipes.base.console import UserError, first_line, say
from ascend_recipes.base.parser import Parser
from ascend_recipes.data.batches.packing import Sequence
from ascend_recipes.devices import hardware, quantize
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import attention, fast_path, recompute
from ascend_recipes.models import loading
from common.training.steps import StepBuilder

import blocks
from overflow import Scaler

_SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
_SCALE = 1024  # of the loss
_ROWS = [[*range(20), *range(start, start + 30)] for start in (100, 200)]


def require_training(device: Device, dropout: float = 0, plain: bool = False) -> None:
    """Refuse a card on which a small model does not train as it does on the host."""
    say("This recipe is experimental. A small model tries the card first.")
    quantize.import_without_the_hub()
    stage = ["loading a model"]
    try:
        with torch.random.fork_rng(devices=[]), contextlib.redirect_stderr(io.StringIO()):
            fault = _fault(device, dropout, plain, stage)
    except Exception as error:  # an operator that the chip lacks
        fault = f"raised {type(error).__name__}: {first_line(error)}"
    if fault:
        raise UserError(
            f"This {device.name} can't train as it is set up: {stage[-1]} {fault}. Nothing was downloaded. "
            f"{tool('doctor')} checks the install, and a newer CANN may have the operator. Failing that, train on a "
            "910B or a GPU, and serve the merged model here."
        )
    overflow = " An overflow is seen." if device.precision == "fp16" else ""
    say(f"The probe passed: the gradient is the host's, and the loss falls.{overflow}")


def _fault(device: Device, dropout: float, plain: bool, stage: list[str]) -> str:
    """Train a small Qwen2 as the real one will be, and return what went wrong. `stage` gets each stage's name."""
    torch.default_generator.manual_seed(0)
    base = loading.from_config(Qwen2Config(vocab_size=512, num_hidden_layers=2, **_SIZES))
    lora = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    stock = get_peft_model(copy.deepcopy(base), copy.deepcopy(lora))
    stock(torch.tensor(_ROWS), labels=torch.tensor(_ROWS)).loss.backward()
    model = get_peft_model(base.to(device.dtype), lora)
    model.load_state_dict(stock.state_dict())
    recompute.enable(base.to(device.own).train(), 1)
    fast = fast_path.enable(model, len(_ROWS[0]), plain)
    attention.use_kernel(base, blocks.attend)
    sequences = [Sequence(array("i", row), array("i", row)) for row in _ROWS]
    pieces = [one.inputs for one in StepBuilder(fast, 2048)([sequences]).walk.passes]
    pieces = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device.own), pieces)
    optimizer, scaler = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 1e-3), Scaler()

    def differentiate(factor: float) -> float:
        optimizer.zero_grad()
        with torch.autocast(device.type, device.dtype, enabled=device.precision != "fp32"):
            loss = torch.stack([model(**piece).loss for piece in pieces]).mean()
        (loss * factor).backward()
        return loss.item()

    def overflows(factor: float) -> bool:
        with scaler.watch:
            differentiate(factor)
        scaler.unscale_(optimizer)
        return scaler.has_overflowed

    stage.append("the forward or the backward pass")
    before = differentiate(_SCALE)
    got, want = (torch.cat([w.grad.flatten().cpu() for w in m.parameters() if w.requires_grad]) for m in (model, stock))
    if not (error := float((got / _SCALE - want).norm() / want.norm())) < 0.05:
        return f"gave a gradient that is {error:.0%} from the host's"
    stage.append("the optimizer's update")
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    if not differentiate(_SCALE) < before:
        return "did not lower the loss"
    if dropout:
        stage.append("--lora_dropout")
        kept, mask = torch.native_dropout(ones := torch.ones(64, 64, dtype=device.dtype).to(device.own), dropout, True)
        if not torch.allclose(torch.ops.aten.native_dropout_backward(ones, mask, 1 / (1 - dropout)), kept, rtol=0.01):
            return "dropped other numbers on the way back"
    stage.append("the test for overflows")
    if device.precision == "fp16" and (overflows(_SCALE) or not overflows(1e9)):
        return "gave a wrong answer"
    return ""


def main() -> None:
    parser = Parser(__doc__)
    parser.add_argument("--use_cpu", action="store_true", help="even if there is a card")
    require_training(hardware.choose_device(use_cpu=parser.parse_known_args()[0].use_cpu))  # a run's flags may stay


if __name__ == "__main__":
    console.run(main)
