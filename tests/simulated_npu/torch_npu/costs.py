"""What the operators would cost on a card: FLOPs, bytes moved, launches and host waits, and a clock made of those.

The counts follow from shapes, and from the copies and casts that CANN's source shows. The clock's rates are round
guesses. They make a choice between two ways repeatable, and say nothing of a real card's speed.
"""

import contextlib
from collections import Counter

import torch

TOTALS = Counter()  # flops, bytes, launches, waits and milliseconds
_FLOPS_A_MILLISECOND, _BYTES_A_MILLISECOND, _LAUNCH = 300e9, 1.2e9, 0.01
_PRODUCTS = ("mm", "bmm", "addmm", "addmm_")
_READ_WHAT_THEY_PICK = ("index_select", "embedding", "gather", "index", "nll_loss_forward")
_ONLY_WRITE = ("fill_", "zero_", "normal_", "uniform_", "bernoulli_", "arange")
_NO_KERNEL = ("empty", "empty_strided", "resize_", "_local_scalar_dense")
_paused = []


def add(flops=0, moved=0, launches=1, waits=0):
    if not _paused:
        time = max(flops / _FLOPS_A_MILLISECOND, moved / _BYTES_A_MILLISECOND) + launches * _LAUNCH
        TOTALS.update(flops=flops, bytes=moved, launches=launches, waits=waits, milliseconds=time)


@contextlib.contextmanager
def paused():
    """For the simulator's own trips to the host."""
    _paused.append(True)
    try:
        yield
    finally:
        _paused.pop()


def size(tensor):
    """An expanded tensor counts once."""
    count = tensor.element_size()
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        count *= length if stride else min(length, 1)
    return count


def kernel(read, written, flops=0, takes_transposed=False):
    """One kernel, and a copy for each operand that is not contiguous."""
    for tensor in (*read, *written):
        is_transposed = takes_transposed and tensor.dim() > 1 and tensor.mT.is_contiguous()
        if not (tensor.is_contiguous() or is_transposed or 0 in tensor.stride()):
            add(moved=2 * size(tensor))
    add(flops, sum(map(size, (*read, *written))))


def of_aten(name, args, result):
    """`args` are the host's views, after the operator has run."""
    if name in _NO_KERNEL:
        return
    read, written = _tensors(args), _tensors([result]) or _tensors(args[:1])
    if name in _PRODUCTS:
        left, right, (out,) = *read[-2:], written
        has_addend = len(read) == 3 and read[0].dim() == 2 and len(read[0]) > 1 and 0 not in read[0].stride()
        kernel([left, right], [out], 2 * out.numel() * left.shape[-1], takes_transposed=True)
        if has_addend:  # the product goes out in fp32; the addend is cast, the two are added, and the sum is cast back
            is_narrow = out.element_size() == 2
            add(moved=out.numel() * (26 if is_narrow else 12), launches=3 if is_narrow else 1)
    elif name in _READ_WHAT_THEY_PICK:
        add(moved=2 * size(written[0]) + sum(map(size, read[1:])))
    elif name in ("scatter_add", "scatter_add_"):
        add(moved=3 * size(read[2]) + size(read[1]))
    elif name == "_fused_adamw_":  # two for each tensor
        add(moved=7 * sum(map(size, args[0])), launches=2 * len(args[0]))
    else:
        kernel([] if name in _ONLY_WRITE else read, written)


def _tensors(values):
    found = []
    for value in values:
        found += _tensors(value) if isinstance(value, list | tuple) else [value] if torch.is_tensor(value) else []
    return found
