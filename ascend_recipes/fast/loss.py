"""Each target's log-probability, without ever holding the logits of more than one chunk of positions."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from ascend_recipes.fast.products import product

CHUNK = 128  # positions; with Qwen's 152k vocabulary, 78 MB for each fp32 copy of the logits
_CHUNK_ON_A_CARD = 1024  # each chunk reads the whole head twice, and with fewer positions a card waits for that


def chunk_size(device_type: str, own_backward: bool) -> int:
    """Return how many positions are scored at a time. Autograd keeps twice the bytes for each, so it gets half."""
    if device_type == "cpu":
        return CHUNK
    return _CHUNK_ON_A_CARD if own_backward else _CHUNK_ON_A_CARD // 2


def token_logprobs(
    head: torch.nn.Module, hidden: Tensor, targets: Tensor, temperature: float = 1.0, own_backward: bool = True
) -> Tensor:
    """Return the log-probability of each of `targets` [n] after `hidden` [n, width], in fp32. n may be zero.

    The logits are divided by `temperature`. Without `own_backward`, the gradient is autograd's alone.
    """
    at_once = own_backward and hidden.requires_grad and len(targets) and has_own_backward(head, hidden.dtype)
    score = _differentiated_at_once if at_once else _recomputed
    size = chunk_size(hidden.device.type, bool(at_once))
    chunks = zip(hidden.split(size), targets.split(size), strict=True)
    return torch.cat([score(head, rows, wanted, temperature) for rows, wanted in chunks])


def mean_loss(logprobs: Tensor) -> Tensor:
    """Return minus the mean. With no targets it is zero, and still part of the graph."""
    return logprobs.sum() / -max(1, len(logprobs))


def logprobs_of_logits(logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Return the log-probability of each of `targets` [n] under `logits` [n, vocabulary], in fp32."""
    logits = logits.float() if temperature == 1 else logits.float() / temperature
    return -cross_entropy(logits, targets, reduction="none")


def has_own_backward(head: torch.nn.Module, dtype: torch.dtype) -> bool:
    """Whether the gradient can be taken in the forward pass.

    That gives the head's own weights none, and comes before fp16's loss scale is known.
    """
    frozen = type(head) is torch.nn.Linear and head.bias is None and not head.weight.requires_grad
    return frozen and dtype != torch.float16


def _recomputed(head: torch.nn.Module, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Score a chunk, and compute its logits again in the backward pass, or autograd would keep those of all chunks."""
    # Not `head(x)`: under ZeRO-3 each call is a collective, and ranks have different numbers of chunks.
    return checkpoint(lambda x: logprobs_of_logits(head.forward(x), targets, temperature), rows, use_reentrant=False)


def _differentiated_at_once(head: torch.nn.Module, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """Score a chunk with one pass through the head each way, in one buffer that turns from logits into their gradient.

    A target's log-probability depends on its own row alone, so that row's gradient serves for any loss built on it.
    """
    weight, targets = head.get_parameter("weight"), targets[:, None]
    with torch.no_grad():
        scores = product(rows, weight.T).float()  # [n, vocabulary]
        if temperature != 1:
            scores /= temperature
        scores -= scores.amax(1, keepdim=True)
        correct = scores.gather(1, targets)
        total = scores.exp_().sum(1, keepdim=True)
        scores.scatter_add_(1, targets, -total)
        gradient = product(scores.to(weight.dtype), weight) / (total * -temperature)
    zero_with_that_gradient = ((rows - rows.detach()) * gradient).sum(1)
    return (correct - total.log()).squeeze(1) + zero_with_that_gradient
