"""The doctor's checks that need torch. Each runs in a process of its own, and prints findings as lines of JSON."""

import copy
import importlib.util
import json
import os
import sys
import time
from array import array
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # `common`, in a checkout

import common.preflight  # noqa: F401

# isort: split
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import PreTrainedModel, Qwen2Config

from ascend_recipes.answers.generation.decoding import Decoder
from ascend_recipes.base import console
from ascend_recipes.base.host import has_nvidia_card
from ascend_recipes.data.batches.packing import Sequence, pack
from ascend_recipes.devices import hardware, npu_attention, quantize, selfcheck
from ascend_recipes.devices.hardware import Device
from ascend_recipes.fast import attention, fast_path, piece_forward
from ascend_recipes.fast.cards import backward_checks, npu
from ascend_recipes.models import loading

_QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
_SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
# One key head would fit any number of query heads. With larger weights, attending to a wrong token shows.
_GROUPED = _SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "initializer_range": 0.05}
_QWEN_VOCABULARY = 152_064
_DROPOUT = 0.05  # the reference recipe's


def report(name: str, detail: str, remedy: str = "", severity: str = "fault", **facts: Any) -> None:
    """Print a finding as a line of JSON. It is ok if `remedy` is empty."""
    finding = {"name": name, "status": severity if remedy else "ok", "detail": detail, "remedy": remedy, "facts": facts}
    print(f"\n{json.dumps(finding)}", flush=True)  # a library may have left its own line open


def devices(device: Device) -> None:
    """Report the cards, and whether a small matrix product gives the right gradient."""
    backend = torch.get_device_module(device.type)
    properties = [] if device.type == "cpu" else map(backend.get_device_properties, range(backend.device_count()))
    cards = [{"name": card.name, "memory_bytes": card.total_memory} for card in properties]
    x = torch.ones(8, 8, dtype=device.dtype).to(device.own).requires_grad_()
    (gradient,) = torch.autograd.grad((x @ x).sum(), x)  # an import can work where the first operator does not
    remedy = "A matrix product gave a wrong gradient. Reinstall CANN's operators for this chip."
    found = f"{len(cards)} x {device.name}, {cards[0]['memory_bytes'] / 2**30:.0f} GiB" if cards else "only the CPU"
    is_wrong = bool(gradient.cpu().ne(16).any())
    if not cards and has_nvidia_card():  # any other cause has ended the probe already
        is_wrong, remedy = True, "CUDA_VISIBLE_DEVICES hides the NVIDIA card. Unset it."
    report(
        "devices", f"{found}; trains in {device.precision}", remedy if is_wrong else "", type=device.type, cards=cards
    )


def operators(device: Device) -> None:
    """Report whether each fused operator and each kind of quantisation works on this device."""
    if device.type == "npu":
        with torch.device("meta"):
            model = _model(_QWEN_7B)
        attention.use_packed_attention(model)
        for name, operator in npu.OPERATORS.items():
            _operator(name, operator.checks(model), device, device.dtype)
        _operator(npu_attention.NAME, npu_attention.checks(device.own), device, device.dtype)
        _operator("fused_adamw", [npu.FUSED_ADAMW], device, torch.float32)
    if device.type != "cpu":
        lora = backward_checks.lora_check(_QWEN_7B["hidden_size"], _DROPOUT, device.dtype)
        _operator(backward_checks.LORA, [lora], device, device.dtype, timed=False)
        if device.precision != "fp16":
            loss = backward_checks.loss_check(_QWEN_VOCABULARY, device.dtype)
            _operator(backward_checks.LOSS, [loss], device, device.dtype, timed=False)
    if importlib.util.find_spec("bitsandbytes"):
        if device.type == "npu":
            _operator("npu_nf4", quantize.NF4_CHECKS, device, device.dtype)
        for kind in ("nf4", "int8"):
            try:
                quantize.choose_kernels(kind, device.own, device.dtype)
                report(f"--quantize {kind}", "a trial layer works, forward and backward")
            except console.UserError as error:
                report(f"--quantize {kind}", str(error), "Train without it.", "warning")
    elif device.type == "cpu":
        report("operators", "this device needs no fused ones")


def _operator(name: str, checks: list[selfcheck.Check], device: Device, dtype: torch.dtype, timed: bool = True) -> None:
    """Report whether one operator agrees with its plain version and, if `timed`, how long each takes."""
    if fault := selfcheck.why_not_offered(name, device.own) or selfcheck.first_fault(name, checks, device.own, dtype):
        report(name, fault, "Runs use plain PyTorch in its place, which is right but slower.", "warning")
        return
    if not timed:  # its check also draws weights on the host
        report(name, "agrees")
        return
    check = checks[0]
    inputs = selfcheck.draw(check.shapes, device.own, dtype)
    fast = _milliseconds(lambda: check.run(check.fast, inputs), device)
    plain = _milliseconds(lambda: check.run(check.plain, inputs), device)
    report(name, f"agrees; {fast:.2f} ms, and its plain twin {plain:.2f} ms", fused_ms=fast, plain_ms=plain)


def _milliseconds(work: Callable[[], object], device: Device) -> float:
    """Return the time that `work` takes: the best of three runs, after one to warm up."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        torch.get_device_module(device.type).synchronize()
        times.append(time.perf_counter() - start)
    return min(times[1:]) * 1e3


def training_step(device: Device) -> None:
    """Compare a step of a small model on the fast path with one of stock transformers on the host."""
    torch.manual_seed(0)
    stock = _model(_SMALL)
    _compare_steps("training step", stock, copy.deepcopy(stock), device)


def lora_step(device: Device) -> None:
    """Compare a LoRA step with the host's.

    It trains as the reference recipe does: an adapter in fp32, on frozen weights of the card's precision.
    """
    torch.manual_seed(0)
    stock = get_peft_model(_model(_SMALL), LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    model = copy.deepcopy(stock)
    for weight in model.parameters():
        if not weight.requires_grad:
            weight.data = weight.data.to(device.dtype)
    _compare_steps("LoRA step", stock, model, device)


def _compare_steps(name: str, stock: Any, model: Any, device: Device) -> None:
    """Train `model` for two steps, and report whether its first gradient is that of `stock` and its loss falls."""
    model.to(device.own)
    rows = [[*range(20), *range(start, start + 30)] for start in (100, 200, 300)]
    want = stock(torch.tensor(rows), labels=torch.tensor(rows)).loss
    want.backward()
    fast = fast_path.enable(model, len(rows[0]), device=device)
    (piece,) = pack([Sequence(array("i", row), array("i", row)) for row in rows], 2048)
    inputs = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: t.to(device.own), piece_forward.model_inputs(piece, True)
    )
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    on_the_host = [weight for weight in stock.parameters() if weight.requires_grad]
    optimizer, losses, errors = torch.optim.AdamW(trained, 1e-3), [], []
    for _ in range(2):
        with torch.autocast(device.type, device.dtype, enabled=device.precision != "fp32"):
            loss = model(**inputs).loss
        loss.backward()
        got, expected = (torch.cat([p.grad.flatten().cpu() for p in weights]) for weights in (trained, on_the_host))
        errors.append(float((got - expected).norm() / expected.norm()))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    is_right = errors[0] < 0.05 and losses[1] < losses[0]
    remedy = "The gradient should be the host's, and the loss fall. Train with --plain, and send us a --report."
    detail = f"the gradient is {errors[0]:.2%} from the host's; loss {losses[0]:.4f}, then {losses[1]:.4f}"
    report(name, detail, "" if is_right else remedy, fast_paths=fast.names)


def generation(device: Device) -> None:
    """Write answers to a padded batch, with and without `--plain`, and compare their probabilities with the host's."""
    torch.manual_seed(0)
    stock = _model(_GROUPED).eval()
    model = copy.deepcopy(stock).to(device.dtype).to(device.own)
    prompts = [[*range(1, 10), *range(start, start + length)] for start, length in ((100, 30), (200, 3), (300, 12))]
    errors = []
    for plain in (False, True):
        for prompt, answer in zip(prompts, Decoder(model, [0], plain).complete(prompts, 4), strict=True):
            logits = stock(torch.tensor([prompt + answer.sampled_ids])).logits[0, len(prompt) - 1 : -1]
            # Rounding may change which token is the likeliest, but hardly how likely that one is.
            best = logits.detach().log_softmax(-1).amax(-1)
            errors.append(float((torch.tensor(answer.logprobs) - best).abs().max()))
    remedy = "They should be the host's. Answer with --use_cpu or through a server, and send us a --report."
    detail = f"in a padded batch, log-probabilities are up to {max(errors):.3f} from the host's"
    report("generation", detail, "" if max(errors) < 0.15 else remedy)


def all_reduce(device: Device) -> None:
    """Report whether a sum over all cards is right, and how long it takes."""
    dist.init_process_group("hccl" if device.type == "npu" else "nccl")
    ranks, numbers = dist.get_world_size(), torch.full((2**22,), dist.get_rank() + 1.0, device=device.own)
    dist.all_reduce(numbers)
    is_wrong = bool(numbers.cpu().ne(ranks * (ranks + 1) / 2).any())
    milliseconds = _milliseconds(lambda: dist.all_reduce(numbers), device)
    if is_wrong or os.environ["RANK"] == "0":
        remedy = "The sum is wrong. Don't train on several cards, and tell the machine's provider."
        detail = f"16 MiB over {console.count(ranks, 'card')} in {milliseconds:.1f} ms"
        report("all-reduce", detail, remedy if is_wrong else "", milliseconds=milliseconds)
    dist.destroy_process_group()


def _model(sizes: Mapping[str, float]) -> PreTrainedModel:
    """Return a Qwen2 of two layers, with random weights."""
    return loading.from_config(Qwen2Config(vocab_size=512, num_hidden_layers=2, **sizes))


if __name__ == "__main__":
    probes = {
        "devices": devices,
        "operators": operators,
        "training step": training_step,
        "LoRA step": lora_step,
        "generation": generation,
        "all-reduce": all_reduce,
    }
    console.run(lambda: probes[sys.argv[1]](hardware.choose_device()))
