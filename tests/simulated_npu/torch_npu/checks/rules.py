"""The kinds of limit that the table in `limits` is made of. A rule takes a call's arguments by their names."""

import math
from collections.abc import Callable, Set
from dataclasses import dataclass

import torch

from .. import chip, ledger
from ..chip import CHIP, require

FLOATS = {torch.float16, torch.bfloat16, torch.float32}
INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
COMPLEX = {torch.complex64, torch.complex128}
NUMBERS = FLOATS | INTEGERS
REAL = NUMBERS | {torch.bool}
ANY = REAL | COMPLEX  # of the dtypes that are checked
_NOT_DATA = {"index", "indices", "target", "mask", "condition", "state_steps"}  # the host's kernels check their dtypes


@dataclass(frozen=True)
class Limits:
    source: str
    dtypes: Set[torch.dtype]  # that each tensor of data may have; for an operator that takes none, its result
    on_ai_cpu: Set[torch.dtype] = frozenset()  # of those, the slow ones on A2. The older chips may have more
    most_axes: int = 8
    rule: Callable[[str, dict], None] | None = None

    def check(self, name, arguments):
        """Raise as the card would, and note in the ledger a call that would run on the AI CPU."""
        tensors = [tensor for key, value in arguments.items() if key not in _NOT_DATA for tensor in _on_card(value)]
        dtypes = [tensor.dtype for tensor in tensors] or [arguments.get("dtype")]
        for dtype in dtypes:
            if dtype not in self.dtypes and dtype in ANY:
                require(False, f"{name} is not implemented for {dtype}; see {self.source}")
        if tensors and max(map(torch.Tensor.dim, tensors)) > self.most_axes:
            require(False, f"{name} takes at most {self.most_axes} axes; see {self.source}")
        if dtypes[0] in self.on_ai_cpu:
            ledger.note("ai cpu", name)
        if self.rule:
            self.rule(name, arguments)


def _on_card(value):
    """Return those of an argument's tensors that are on a card."""
    values = value if isinstance(value, list | tuple) else [value]
    return [item for item in values if isinstance(item, torch.Tensor) and not item.is_cpu]


def _refuse_a_silent_error(name, what):
    raise RuntimeError(f"{name}: {what}, and a real card would not say so [simulated CANN {chip.CANN}]")


def only_on_a2(name, _):
    """ops-nn's optim/apply_adam_w_v2/README.md."""
    require(CHIP.is_a2, f"{name}: aclnnApplyAdamWV2 does not support this chip")


def matrix_before_a_batch(name, arguments):
    """op-plugin's MatmulBackwardKernelNpuOpApi.cpp views the gradient where it should permute it, until CANN 8.5."""
    left, right = arguments["self"], arguments["other"]
    if chip.CANN < (8, 5) and left.requires_grad and torch.is_grad_enabled():
        is_one_matrix = math.prod(left.shape[:-2]) == 1 and left.dim() > 1 and left.shape[-2] > 1
        if is_one_matrix and math.prod(right.shape[:-2]) > 1:
            _refuse_a_silent_error(name, "the gradient of one matrix times a batch of matrices is wrong")


def ones_like_keeps_its_dtype(name, arguments):
    """op-plugin's OnesLikeKernelNpuOpApi.cpp forgets the tensor's dtype if a card is named, until CANN 8.5."""
    names_only_a_card = arguments.get("device") is not None and arguments.get("dtype") is None
    if chip.CANN < (8, 5) and names_only_a_card and arguments["self"].dtype != torch.get_default_dtype():
        _refuse_a_silent_error(name, "with a device and no dtype, the result has the default dtype")


def padding_leaves_something(name, arguments):
    """`CheckShape` in aclnn_constant_pad_nd.cpp."""
    shape, pad = arguments["self"].shape, arguments["pad"]
    lengths = [length + start + end for length, start, end in zip(shape[::-1], pad[::2], pad[1::2], strict=False)]
    require(0 not in lengths or max(pad) <= 0, f"{name} can't lengthen one axis while another is left empty")


def sorts_no_booleans(name, arguments):
    """aclnn_sort.cpp lists them from CANN 8.5 on."""
    require(chip.CANN >= (8, 5) or arguments["self"].dtype != torch.bool, f"{name} is not implemented for torch.bool")


def usual_order_of_norm(name, arguments):
    """op-plugin's LinalgNormKernelNpuOpApi.cpp hands the others to an older operator, whose source is not public."""
    if arguments.get("ord", 2) not in (0, 1, 2, 3, math.inf, -math.inf):
        raise NotImplementedError(f"{name} is simulated only for the orders 0 to 3 and infinity")


def sizes_of_a_convolution(name, arguments):
    """From the operator's page, aclnnConvolution.md."""
    require(arguments["groups"] <= 65_535, f"{name} takes at most 65535 groups")
    require(max(arguments["padding"]) <= 255, f"{name} takes a padding of at most 255")
    require(max(*arguments["input"].shape, *arguments["weight"].shape) <= 10**6, f"{name} takes no axis over 1000000")
    if CHIP.is_310p and name == "convolution" and arguments["input"].dim() > 3:
        require(max(arguments["input"].shape[-2:]) <= 4096, f"{name} takes no picture with a side over 4096")
        require(max(arguments["weight"].shape[2:]) <= 255, f"{name} takes no kernel with a side over 255")


def weight_and_bias_of_one_dtype(name, arguments):
    """`CheckInputDtype` in aclnn_layer_norm.cpp. Until CANN 9.0, op-plugin makes a missing one in the input's dtype."""
    pair = [arguments["weight"], arguments["bias"]]
    if chip.CANN < (9, 0):
        pair = [arguments["input"] if tensor is None else tensor for tensor in pair]
    dtypes = {tensor.dtype for tensor in pair if tensor is not None}
    require(len(dtypes) <= 1, f"{name} needs a weight and a bias of one dtype")


def isin_has_few_to_look_for(name, arguments):
    """op-plugin's IsInKernelNpuOpApi.cpp compares a few. More it sorts, which for integers needs the AI CPU."""
    elements, wanted = arguments["elements"], arguments["test_elements"]
    if not elements.is_floating_point() and wanted.numel() >= int(10 * elements.numel() ** 0.145):
        ledger.note("ai cpu", name)


def cumsum_of_floats_or_int32(name, arguments):
    """`IsAiCoreSupport` in cumsum.cpp, which sees the result's dtype. Unless that is named, integers sum to int64."""
    tensor = arguments["self"]
    dtype = arguments.get("dtype") or (tensor.dtype if tensor.is_floating_point() else torch.int64)
    if not dtype.is_floating_point and dtype != torch.int32:
        ledger.note("ai cpu", name)


def indices_of_one_shape(name, arguments):
    """`check_index_aicore` in aclnn_index.cpp, and its twin for writing: the AI Core broadcasts no indices."""
    if len({index.shape for index in arguments["indices"] if index is not None}) > 1:
        ledger.note("ai cpu", name)


def casts_of_the_older_chips(name, arguments):
    """The pairs in ops-math's cast.cpp. The AI Core of those chips casts nothing between int64 and fp32."""
    tensors = _on_card([arguments["self"], arguments["src"]])
    if not CHIP.is_a2 and {tensor.dtype for tensor in tensors} == {torch.int64, torch.float32}:
        ledger.note("ai cpu", name)


def short_rows_on_a_310p(name, arguments):
    """`UseAicore310P` in scatter_elements.cpp. A real vocabulary is too long a row."""
    tensor, index = arguments["self"], arguments["index"]
    is_along_rows = index.dim() == 2 and arguments["dim"] in (1, -1)
    if CHIP.is_310p and not (is_along_rows and len(index) >= 3 and tensor.shape[1] < 48_000):
        ledger.note("ai cpu", name)


def inputs_read_in_fp16(name):
    """Return the places of the arguments that the chip casts from fp32 to fp16. Its result is still in fp32.

    Products: `SetMmSupportDType` in ops-nn's matmul_util.cpp. Sorting: aclnn_sort.cpp and aclnn_topk.cpp.
    """
    if CHIP.is_a2 or (CHIP.is_310p and name in ("sort", "topk")):
        return ()
    return {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "sort": (0,), "topk": (0,)}.get(name, ())
