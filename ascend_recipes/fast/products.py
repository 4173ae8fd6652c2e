"""Matrix products for code that has a backward of its own: autograd does not follow them."""

import torch
from torch import Tensor

from ascend_recipes.base.tolerance import is_skipped

# torch sends fp32 to MKL, which uses half of the width of AMD's recent CPUs. oneDNN is in torch too, and uses it all.
# On Intel's it gains nothing, and small products take twice as long.
_CPU: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # an older torch may lack it
_IS_RECENT_AMD = bool(_CPU.get("sse4a") and _CPU.get("avx512_f"))  # only AMD has SSE4a
_HAS_ONEDNN = _IS_RECENT_AMD and torch.backends.mkldnn.is_available() and not is_skipped("onednn_products")


def product(left: Tensor, right: Tensor, add_to: Tensor | None = None) -> Tensor:
    """Return `left @ right`, plus `add_to`, which has that shape and may be written over."""
    is_fp32 = left.dtype == right.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_on_cpu = left.is_cpu and type(left) is Tensor  # and not a tracer's stand-in
    is_filled = left.numel() > 0  # oneDNN refuses an empty product, as in a piece without targets
    if not (_HAS_ONEDNN and is_on_cpu and is_fp32 and is_filled and torch.backends.mkldnn.enabled):
        return left @ right if add_to is None else add_to.addmm_(left, right)
    if add_to is None:
        return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(left, add_to, right.T, None, "add")


def add_product(total: Tensor | None, left: Tensor, right: Tensor, in_the_product: bool) -> Tensor:
    """Return `total + left @ right`, and write over `total`, which may be None.

    A CPU or a GPU adds `in_the_product` for free. CANN does it in four kernels, by way of fp32, which move about 28
    bytes for each 16-bit number. A product and then a sum move 8.
    """
    if total is None:
        return product(left, right)
    return product(left, right, total) if in_the_product else total.add_(left @ right)
