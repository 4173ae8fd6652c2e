"""Autocast for the operators that decide a transformer's dtypes. The real table is longer."""

import torch
from torch.utils._pytree import tree_map_only

_NARROW = "linear.default matmul.default mm.default bmm.default addmm.default scaled_dot_product_attention.default"
_WIDE = "rsqrt.default pow.Tensor_Scalar nll_loss.default"
_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _casting(operator, narrow):
    def kernel(*args, **kwargs):
        dtype = torch.get_autocast_dtype("npu") if narrow else torch.float32
        with torch._C._ExcludeDispatchKeyGuard(_KEY):
            args, kwargs = tree_map_only(
                torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs)
            )
            return operator(*args, **kwargs)

    return kernel


_everything = torch.library.Library("_", "IMPL")
_everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
_library = torch.library.Library("aten", "IMPL")
for _name in (*_NARROW.split(), *_WIDE.split()):
    _packet, _overload = _name.split(".")
    _operator = getattr(getattr(torch.ops.aten, _packet), _overload)
    _library.impl(_operator, _casting(_operator, _name in _NARROW.split()), "AutocastPrivateUse1")
