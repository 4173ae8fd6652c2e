"""The fused operators, from the vendor's documents: the real signatures, limits and traps.

Each computes on the host in fp32, and like the real one keeps only its inputs for backward; attention, its result too.
"""

import functools
import inspect
from itertools import compress, pairwise

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import costs, ledger
from .allocated import Allocated
from .chip import CHIP, require
from .kernels import one_card
from .memory import to_host

EXPOSED = {}
_FLOATS = (torch.float16, torch.float32, torch.bfloat16)
_NO_LIMIT = 2147483647
_QUERIES_AT_ONCE = 192


class _OnHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, names, *values):
        ctx.function, ctx.names, ctx.others = function, names, [None if torch.is_tensor(v) else v for v in values]
        results = function(**{n: to_host(v) if torch.is_tensor(v) else v for n, v in zip(names, values, strict=True)})
        with costs.paused():
            results = tree_map_only(torch.Tensor, lambda result: result.contiguous().to(values[0].device), results)
        ctx.flops = _attention_flops(**dict(zip(names, values, strict=True))) if "actual_seq_qlen" in names else 0
        costs.kernel(_operands(names, values), tree_leaves(results)[:1], ctx.flops)
        result = results[0] if function.__name__ == "npu_fusion_attention" else None
        ctx.save_for_backward(result, *(value if torch.is_tensor(value) else None for value in values))
        return results

    @staticmethod
    @torch.enable_grad()
    def backward(ctx, gradient, *_):
        needed, saved = ctx.needs_input_grad[2:], ctx.saved_tensors[1:]
        if ctx.function.__name__ == "npu_fusion_attention":
            query, key, value = saved[:3]
            require(query.shape[2] <= 512, "the backward pass takes a head size of up to 512")
            Allocated.require_room(4 * (query.numel() + key.numel() + value.numel()))  # its workspace, in fp32
        given = zip(saved, ctx.others, needed, strict=True)
        values = [other if tensor is None else to_host(tensor).requires_grad_(need) for tensor, other, need in given]
        result = tree_leaves(ctx.function(**dict(zip(ctx.names, values, strict=True))))[0]
        found = iter(torch.autograd.grad(result, list(compress(values, needed)), to_host(gradient)))
        with costs.paused():
            gradients = [next(found).contiguous().to(gradient.device) if need else None for need in needed]
        costs.kernel([gradient, *_operands(ctx.names, saved)], list(compress(gradients, needed)), ctx.flops * 5 // 2)
        return None, None, *gradients


def _operands(names, values):
    """Of attention's fixed mask, the kernel reads only the blocks on the diagonal."""
    return [value for name, value in zip(names, values, strict=True) if torch.is_tensor(value) and name != "atten_mask"]


def _attention_flops(query, actual_seq_qlen, actual_seq_kvlen, key, **_):
    segments = zip(_lengths(actual_seq_qlen, query), _lengths(actual_seq_kvlen, key), strict=True)
    return 4 * query.shape[1] * query.shape[2] * sum(q * (2 * k - q + 1) // 2 for q, k in segments)


def _exposed(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        types = [type(value).__name__.replace("Parameter", "Tensor") for value in given.values()]
        names = [f"{name}=" * (name in kwargs) for name in given]
        ledger.note("fused", f"{function.__name__}({', '.join(map(str.__add__, names, types))})")
        if any(isinstance(value, torch.Tensor) and value.device.type != "npu" for value in given.values()):
            raise RuntimeError("Expected NPU tensor, please check whether the input tensor device is correct")
        one_card(function.__name__, given.values())
        require(args[0].dtype in _FLOATS, f"{args[0].dtype} is not supported")
        return _OnHost.apply(function, list(given), *given.values())

    EXPOSED[function.__name__] = call
    return call


@_exposed
def npu_rms_norm(self, gamma, epsilon=1e-06):
    require(CHIP.is_a2 or CHIP.is_310p, "aclnnRmsNorm has no kernel to launch on this chip", in_the_queue=True)
    require(2 <= self.dim() <= 8 and gamma.shape == self.shape[-gamma.dim() :], "gamma does not fit the input")
    require(gamma.dtype == self.dtype or (CHIP.is_a2 and gamma.dtype == torch.float32), "gamma has the wrong dtype")
    rstd = (self.float().square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return (self.float() * rstd * gamma.float()).to(self.dtype), rstd.detach()


@_exposed
def npu_swiglu(self, dim=-1):
    require(CHIP.is_a2 or CHIP.is_310p, "aclnnSwiGlu does not support this chip")
    require(self.numel() and self.is_contiguous() and self.shape[dim] % 2 == 0, "need a contiguous, even input")
    gate, up = self.float().chunk(2, dim)
    return (gate * gate.sigmoid() * up).to(self.dtype)


@_exposed
def npu_rotary_mul(self, r1, r2, rotary_mode="half", rotate=None):
    if rotary_mode != "half" or rotate is not None:
        raise NotImplementedError("only the half mode is simulated")
    require(self.dim() == 4 and self.dtype == r1.dtype == r2.dtype and r1.shape == r2.shape, "inputs do not match")
    require(CHIP.is_a2, "this chip has rotary only as a compiled operator, and JIT is off", in_the_queue=True)
    batch, second, third, size = self.shape
    is_bsnd = r1.shape[2] == 1 != third  # else BNSD
    require(size % 2 == 0 and size < 896 and max(batch, third if is_bsnd else second) < 1000, "the input is too large")
    shared = (second, 1, size) if is_bsnd else (1, third, size)
    shapes = [(1, *shared), (batch, *shared), tuple(self.shape)]
    require(tuple(r1.shape) in shapes, f"r1 can't be {tuple(r1.shape)}")
    low, high = self.float().chunk(2, -1)
    return (r1.float() * self.float() + r2.float() * torch.cat([-high, low], -1)).to(self.dtype)


@_exposed
def npu_fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0, keep_prob=1.0,
    pre_tockens=_NO_LIMIT, next_tockens=_NO_LIMIT, inner_precise=0, prefix=None, actual_seq_qlen=None,
    actual_seq_kvlen=None, sparse_mode=0, gen_mask_parallel=True, sync=False, softmax_layout="", sink=None,
    dropout_mask=None, seed=0, offset=0,
):  # fmt: skip
    require(CHIP.is_a2, "aclnnFlashAttentionVarLenScore does not support this chip")
    require(padding_mask is None, "padding_mask is not supported")
    rare = (pse, prefix, sink, dropout_mask, keep_prob, pre_tockens, next_tockens)
    if input_layout != "TND" or sparse_mode > 3 or rare != (None, None, None, None, 1, _NO_LIMIT, _NO_LIMIT):
        raise NotImplementedError("only plain TND attention is simulated")
    require(query.dtype == key.dtype == value.dtype, "query, key and value differ in dtype")
    require(query.dim() == 3 and key.shape[:2] == value.shape[:2], "TND takes [tokens, heads, size]")
    require(head_num == query.shape[1] <= 256 and head_num % key.shape[1] == 0, "head_num does not fit")
    require(value.shape[2] <= key.shape[2] == query.shape[2] <= 768, "the head sizes do not fit")
    query_lengths, key_lengths = _lengths(actual_seq_qlen, query), _lengths(actual_seq_kvlen, key)
    require(len(query_lengths) == len(key_lengths) <= 1024, "too many sequences")
    require(softmax_layout in ("", "TND"), f"softmax_layout can't be {softmax_layout}")
    is_short_of_keys = any(queries > keys for queries, keys in zip(query_lengths, key_lengths, strict=True))
    require(not (sparse_mode == 3 and is_short_of_keys), "in mode 3, no sequence has more queries than keys")
    if atten_mask is not None:
        shape = (2048, 2048) if sparse_mode >= 2 else (max(query_lengths), max(key_lengths))
        require(atten_mask.dtype in (torch.bool, torch.uint8) and atten_mask.shape == shape, f"need a {shape} mask")

    results = []
    for segment in zip(query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True):
        q, k, v = (tensor.float().transpose(0, 1) for tensor in segment)
        if atten_mask is None:  # then `sparse_mode` means nothing
            hidden = torch.zeros(q.shape[1], k.shape[1], dtype=torch.bool, device="cpu")
        else:
            hidden = _hidden(atten_mask, sparse_mode, q.shape[1], k.shape[1])
        blocks = zip((q * scale).split(_QUERIES_AT_ONCE, 1), hidden.split(_QUERIES_AT_ONCE), strict=True)
        results += [_attend(queries, k, v, rows) for queries, rows in blocks]
    return torch.cat(results).to(query.dtype), *[query.new_empty(0)] * 3, 0, 0, 0


def _attend(queries, keys, values, hidden):
    """Leave out the last keys if they are hidden from all these queries. That halves the work on a long sequence."""
    seen = hidden.shape[1] - int(hidden.view(torch.uint8).amin(0).flip(0).argmin())
    scores = queries.unflatten(0, (len(keys), -1)) @ keys[:, None, :seen].mT
    weights = scores.masked_fill(hidden[:, :seen], -torch.inf).softmax(-1)
    return (weights @ values[:, None, :seen]).flatten(0, 1).transpose(0, 1)


def npu_grouped_matmul(x, weight, *, group_list=None, split_item=0, group_type=None, group_list_type=0):
    """One tensor each way, and no autograd. The real one has more keywords, for quantised inputs."""
    ledger.note("fused", "npu_grouped_matmul")
    require(CHIP.is_a2, "training through it is simulated only on A2")
    require(all(t.device.type == "npu" for t in (*x, *weight, group_list)), "Expected NPU tensor")
    (left,), (right,), counts = map(to_host, x), map(to_host, weight), to_host(group_list)
    require(left.dtype == right.dtype and counts.dtype == torch.int64, "the dtypes do not fit")
    require(split_item in (2, 3) and group_type in (0, 2) and 1 < len(counts) <= 1024, "the groups do not fit")
    counts = (counts if group_list_type == 1 else counts.diff(prepend=counts.new_zeros(1))).tolist()
    if group_type == 0:
        require(left.is_contiguous(), "x can't be transposed")
        require(right.is_contiguous() or right.mT.is_contiguous(), "weight is neither plain nor transposed")
        result = torch.cat([rows.float() @ one.float() for rows, one in zip(left.split(counts), right, strict=True)])
    else:
        require(left.T.is_contiguous() and right.is_contiguous(), "x must be transposed, and weight must not")
        pairs = zip(left.split(counts, 1), right.split(counts), strict=True)
        result = torch.stack([columns.float() @ rows.float() for columns, rows in pairs])
    return [result.to(left.dtype).to(one_card("npu_grouped_matmul", [*x, *weight, group_list]))]


EXPOSED["npu_grouped_matmul"] = npu_grouped_matmul


def _lengths(ends, tensor):
    if not isinstance(ends, list | tuple) or not all(type(end) is int for end in ends):
        raise TypeError("TND needs the sequences' ends as a list of integers on the host")
    lengths = [end - start for start, end in pairwise([0, *ends])]
    require(min(lengths) > 0 and ends[-1] == len(tensor), "the ends must be cumulative, with no leading 0")
    return lengths


def _hidden(mask, sparse_mode, queries, keys):
    """True hides. The causal modes read the mask that they are given, by each key's distance from the diagonal."""
    if sparse_mode < 2:
        return mask[:queries, :keys].bool()
    ahead = torch.arange(1 - queries, keys) - (keys - queries) * (sparse_mode == 3)
    by_distance = mask[(-ahead).clamp(0, 2047), ahead.clamp(0, 2047)].bool()
    return by_distance.unfold(0, keys, 1).flip(0)  # each query's row starts one distance earlier than the row above
