"""Each ATen operator that the product sends to a card, and what the vendor's source says of it.

An operator is listed only once its source has been read. Add one as docs/code.md says, under "Recording the operators".

| CANN | torch-npu and op-plugin | ops-math and ops-nn |
|---|---|---|
| 8.3 | 2.7.1, 691bf15a | None is public. In its place, 1fea8717 and 027c5c3a of October 2025, or else branch 8.5.0 |
| 9.1 | 2.10.0.post4, 8b9c8534 | Branch 9.1.0: 165d41f0 and 90ec4927 |
| 9.2 | 2.10.0.post7: only its list of operators | Branch 9.2.0-beta.2, 0a2ce5b5 and 19c431eb, where they differ |

`source` names a folder of ops-math (`math:`) or ops-nn (`nn:`) in branch 9.1.0, and the file in its `op_api`.
Limits that the host's kernels share, such as on shapes that don't fit, are left to those. The older chips have no bf16
in any operator. Only the dtypes of `ANY` are checked: of fp64, torch-npu makes fp32.
"""

from torch import bfloat16, complex64, float32, int8, int16, int32, int64, uint8
from torch import bool as boolean

from . import rules
from .rules import ANY, COMPLEX, FLOATS, INTEGERS, NUMBERS, REAL, Limits

_TABLE = {
    # Making and copying
    "copy_": Limits("math:view_copy/aclnn_copy", ANY, rule=rules.casts_of_the_older_chips),
    "fill_.Scalar fill_.Tensor full": Limits("math:fill/aclnn_fill_scalar", ANY),
    "zero_ zeros zeros_like": Limits("math:zero_op/aclnn_zero", ANY),
    "ones": Limits("math:ones_like/aclnn_ones", REAL, on_ai_cpu={int16, int64}),
    "ones_like": Limits("math:ones_like/aclnn_ones", REAL, rule=rules.ones_like_keeps_its_dtype),
    "arange arange.start arange.start_step": Limits("math:range/aclnn_arange", FLOATS | {int32, int64}),
    "uniform_": Limits("math:dsa_random_uniform/aclnn_uniform", NUMBERS),
    "normal_": Limits("math:dsa_random_normal/aclnn_normal", REAL),
    "cat cat.out flatten_dense_tensors": Limits("math:concat_d/aclnn_cat", REAL | {complex64}),
    "stack": Limits("math:pack/aclnn_stack", ANY),
    "repeat": Limits("math:tile/aclnn_repeat", ANY),
    "repeat_interleave.self_int": Limits("nn:repeat_interleave/aclnn_repeat_interleave", REAL),
    "flip": Limits("nn:reverse_v2/aclnn_flip", ANY),
    "tril": Limits("math:tril/aclnn_tril", REAL),
    "triu": Limits("math:triu/aclnn_triu", REAL),
    "constant_pad_nd": Limits(
        "math:pad_v3/aclnn_constant_pad_nd", ANY, on_ai_cpu={uint8, int16, int64}, rule=rules.padding_leaves_something
    ),
    # Arithmetic
    "add.Tensor add.Scalar add.out add_.Tensor add_.Scalar": Limits("math:add/aclnn_add", ANY),
    "sub.Tensor sub.Scalar sub.out sub_.Tensor sub_.Scalar": Limits("math:sub/aclnn_sub", ANY),
    "rsub.Scalar": Limits("math:sub/aclnn_rsub", NUMBERS | COMPLEX),
    "mul.Tensor mul.Scalar mul.out mul_.Tensor mul_.Scalar": Limits("math:mul/aclnn_mul", ANY),
    "div.Tensor div.Scalar div.out div_.Tensor div_.Scalar": Limits("math:div/aclnn_div", ANY),
    "floor_divide": Limits("math:floor_div/aclnn_floor_divide", REAL, on_ai_cpu={int16, int64}),
    "addcmul addcmul_": Limits("math:addcmul/aclnn_addcmul", NUMBERS - {int16}, on_ai_cpu={uint8, int8, int64}),
    "addcdiv_": Limits("math:addcdiv/aclnn_addcdiv", FLOATS | {int64}),
    "lerp_.Scalar": Limits("math:lerp/aclnn_lerp_scalar", FLOATS),
    "pow.Scalar pow.Tensor_Scalar pow_.Scalar": Limits("math:pow/aclnn_pow", ANY),
    "abs": Limits("math:abs/aclnn_abs", REAL),  # complex64 too, in 9.1
    "neg": Limits("math:neg/aclnn_neg", FLOATS | COMPLEX | {int8, int32, int64}),
    "ceil": Limits("math:ceil/aclnn_ceil", FLOATS),
    "round": Limits("math:round/aclnn_round", FLOATS | {int32, int64}),
    "clamp clamp_ clamp_min clamp_min_": Limits("math:clip_by_value_v2/aclnn_clamp", NUMBERS),
    "maximum": Limits("math:maximum/aclnn_maximum", REAL),
    "minimum": Limits("math:minimum/aclnn_minimum", REAL),
    "reciprocal": Limits("math:reciprocal/aclnn_reciprocal", ANY),
    "sqrt": Limits("math:sqrt/aclnn_sqrt", ANY),
    "rsqrt rsqrt_": Limits("math:rsqrt/aclnn_rsqrt", ANY),
    "exp exp_": Limits("math:exp/aclnn_exp", FLOATS | COMPLEX | {boolean, int64}),
    "expm1": Limits("math:expm1/aclnn_expm1", FLOATS | {boolean, int64}),
    "log log_": Limits("math:log/aclnn_log", ANY),
    "sin": Limits("math:sin/aclnn_sin", ANY),
    "cos": Limits("math:cos/aclnn_cos", ANY),
    "polar": Limits("math:polar/aclnn_polar", {float32}),
    # Comparing and choosing
    "eq.Tensor eq.Scalar": Limits("math:equal/aclnn_eq_tensor", ANY),
    "ne.Tensor ne.Scalar isnan": Limits("math:not_equal/aclnn_ne_tensor", ANY),
    "gt.Tensor gt.Scalar": Limits("math:greater/aclnn_gt_tensor", REAL),
    "lt.Tensor lt.Scalar": Limits("math:less/aclnn_lt_tensor", REAL),
    "le.Tensor le.Scalar": Limits("math:less_equal/aclnn_le_tensor", REAL),
    "ge.Tensor": Limits("math:greater_equal/aclnn_ge_tensor", REAL),
    "ge.Scalar": Limits("math:greater_equal/aclnn_ge_scalar", NUMBERS),
    "equal": Limits("math:tensor_equal/aclnn_equal", REAL),
    "isin.Tensor_Tensor": Limits("math:equal/aclnn_eq_tensor", REAL, rule=rules.isin_has_few_to_look_for),
    "isfinite": Limits("math:is_finite/aclnn_is_finite", REAL),
    "isneginf.out": Limits("math:is_neg_inf/aclnn_isneginf", REAL),
    "logical_and": Limits("math:logical_and/aclnn_logical_and", ANY),
    "logical_or": Limits("math:logical_or/aclnn_logical_or", ANY),
    "logical_not": Limits("math:logical_not/aclnn_logical_not", REAL),
    "bitwise_not": Limits("math:bitwise_not/aclnn_bitwise_not", INTEGERS | {boolean}),
    "bitwise_and.Tensor bitwise_and.Scalar": Limits(
        "math:bitwise_and/aclnn_bitwise_and_tensor", INTEGERS | {boolean}, on_ai_cpu={uint8, int8}
    ),
    "bitwise_or.Tensor": Limits(
        "math:bitwise_or/aclnn_bitwise_or_tensor", INTEGERS | {boolean}, on_ai_cpu={uint8, int8}
    ),
    "__rshift__.Scalar": Limits("math:right_shift/aclnn_right_shift", INTEGERS, on_ai_cpu=INTEGERS),
    "__lshift__.Scalar": Limits("math:left_shift/aclnn_left_shift", INTEGERS, on_ai_cpu=INTEGERS),
    "where.self": Limits("math:select/aclnn_s_where", ANY),
    "masked_fill_.Scalar masked_fill_.Tensor": Limits(
        "math:masked_fill/aclnn_masked_fill_scalar", REAL - {uint8, int16}, on_ai_cpu={int64}
    ),
    # Reducing
    "sum sum.dim_IntList": Limits("math:reduce_sum/aclnn_reduce_sum", ANY),
    "mean mean.dim": Limits("math:reduce_mean/aclnn_mean", NUMBERS | COMPLEX),
    "cumsum": Limits("math:cumsum/aclnn_cumsum", ANY, rule=rules.cumsum_of_floats_or_int32),
    "all all.dim": Limits("math:reduce_all/aclnn_all", REAL),
    "any any.dim": Limits("math:reduce_any/aclnn_any", REAL),
    "max amax": Limits("math:reduce_max/aclnn_amax", REAL),
    "min amin": Limits("math:reduce_min/aclnn_amin", REAL),
    "max.dim": Limits("math:arg_max_with_value/aclnn_max_dim", FLOATS | {boolean, int64}),
    "argmax.out": Limits("math:arg_max_v2/aclnn_argmax", NUMBERS),
    "linalg_vector_norm": Limits("nn:lp_norm_v2/aclnn_linalg_vector_norm", FLOATS, rule=rules.usual_order_of_norm),
    "sort sort.stable argsort": Limits("math:sort/aclnn_sort", REAL, on_ai_cpu=INTEGERS, rule=rules.sorts_no_booleans),
    "topk": Limits("nn:gather_elements/aclnn_topk", NUMBERS, on_ai_cpu=INTEGERS),
    "bucketize.Tensor": Limits("math:search_sorted/aclnn_searchsorted", NUMBERS - {bfloat16}, on_ai_cpu=NUMBERS),
    # Indexing
    "embedding": Limits("nn:embedding/aclnn_embedding", ANY),
    "embedding_dense_backward": Limits("nn:embedding_dense_grad_v2/aclnn_embedding_dense_backward", FLOATS),
    "index_select": Limits("nn:gather_v2/aclnn_index_select", ANY),
    "gather": Limits("nn:gather_elements_v2/aclnn_gather", REAL),
    "index.Tensor": Limits("nn:index/aclnn_index", REAL, on_ai_cpu={int16}, rule=rules.indices_of_one_shape),
    "_index_put_impl_ index_put index_put_": Limits(
        "nn:index_put_v2/aclnn_index_put_impl", REAL, on_ai_cpu={int16}, rule=rules.indices_of_one_shape
    ),
    "index_add index_add.out": Limits(
        "nn:inplace_scatter_add/aclnn_index_add", REAL, on_ai_cpu={boolean, uint8, int8, int64}
    ),
    "scatter_.src scatter_.value scatter_add scatter_add_": Limits(
        "nn:scatter_elements_v2/aclnn_scatter", ANY, on_ai_cpu={boolean, int16, int64}, rule=rules.short_rows_on_a_310p
    ),
    "one_hot": Limits("math:one_hot/aclnn_one_hot", {int32, int64}),
    "masked_select": Limits("math:masked_select_v3/aclnn_masked_select", REAL),
    "nonzero where": Limits("nn:non_zero/aclnn_nonzero", REAL, on_ai_cpu={int16, int32, int64}),
    # Products
    "matmul": Limits("nn:mat_mul_v3/aclnn_matmul", FLOATS, most_axes=6, rule=rules.matrix_before_a_batch),
    "mm mm.out": Limits("nn:mat_mul_v3/aclnn_mm", FLOATS),
    "addmm addmm.out addmm_": Limits("nn:mat_mul_v3/aclnn_addmm", FLOATS),
    "bmm": Limits("nn:batch_mat_mul_v3/aclnn_batch_matmul", FLOATS),
    "convolution": Limits("nn:convolution_forward/aclnn_convolution", FLOATS, rule=rules.sizes_of_a_convolution),
    "convolution_backward": Limits(
        "nn:convolution_backward/aclnn_convolution_backward", FLOATS, rule=rules.sizes_of_a_convolution
    ),
    "linalg_solve_triangular": Limits(
        "math:triangular_solve/aclnn_triangular_solve", COMPLEX | {float32}, on_ai_cpu=COMPLEX | {float32}
    ),
    # Layers and losses
    "silu silu.out": Limits("nn:swish/aclnn_silu", FLOATS),
    "silu_backward silu_backward.grad_input": Limits("nn:silu_grad/aclnn_silu_backward", FLOATS),
    "sigmoid": Limits("nn:sigmoid/aclnn_sigmoid", ANY),
    "sigmoid_backward": Limits("nn:sigmoid_grad/aclnn_sigmoid_backward", FLOATS | COMPLEX),
    "log_sigmoid": Limits("nn:log_sigmoid/aclnn_logsigmoid", FLOATS),
    "log_sigmoid_backward": Limits("nn:logsigmoid_grad/aclnn_logsigmoid_backward", FLOATS),
    "softplus": Limits("nn:softplus_v2/aclnn_softplus", FLOATS),
    "softplus_backward.grad_input": Limits("nn:softplus_v2_grad/aclnn_softplus_backward", FLOATS),
    # Always the tanh form, whatever `approximate` says, which is up to 4.7e-4 off the exact one. That is not simulated.
    # From CANN 9.0, torch-npu has `gelu.out` in its place, which obeys if TORCH_NPU_USE_COMPATIBLE_IMPL is 1.
    "gelu": Limits("nn:gelu/aclnn_gelu", FLOATS),
    # Its page leaves out the 310P, but its code has a branch for that chip and refuses none.
    "native_layer_norm": Limits("nn:layer_norm_v4/aclnn_layer_norm", FLOATS, rule=rules.weight_and_bias_of_one_dtype),
    "softmax.int _softmax": Limits("nn:softmax_v2/aclnn_softmax", FLOATS),
    "_softmax_backward_data": Limits("nn:softmax_grad/aclnn_softmax_backward", FLOATS),
    "_log_softmax": Limits("nn:log_softmax_v2/aclnn_log_softmax", FLOATS),
    "_log_softmax_backward_data": Limits("nn:log_softmax_grad/aclnn_logsoftmax_backward", FLOATS),
    "nll_loss_forward": Limits("nn:nll_loss/aclnn_nll_loss", FLOATS),
    "nll_loss_backward": Limits("nn:nll_loss_grad/aclnn_nll_loss_backward", FLOATS),
    "dropout native_dropout native_dropout_backward": Limits("math:drop_out_do_mask/aclnn_dropout_do_mask", FLOATS),
    # Optimizers. On the older chips, torch-npu makes a loop of each `_foreach`. In 9.2, some take more integers.
    "_fused_adamw_": Limits("nn:apply_adam_w_v2/aclnn_apply_adam_w_v2", FLOATS, rule=rules.only_on_a2),
    "_foreach_add_.Scalar": Limits("nn:foreach_add_scalar/aclnn_foreach_add_scalar_v2", FLOATS | {int32}),
    "_foreach_add_.List": Limits("nn:foreach_add_list/aclnn_foreach_add_list_v2", FLOATS | {int32}),
    "_foreach_sub_.List": Limits("nn:foreach_sub_list/aclnn_foreach_sub_list_v2", FLOATS | {int32}),
    "_foreach_mul_.Scalar": Limits("nn:foreach_mul_scalar/aclnn_foreach_mul_scalar_v2", FLOATS | {int32}),
    "_foreach_addcmul_.Scalar": Limits("nn:foreach_addcmul_scalar/aclnn_foreach_addcmul_scalar_v2", FLOATS | {int32}),
    "_foreach_addcdiv_.ScalarList": Limits("math:addcdiv/aclnn_addcdiv", FLOATS | {int64}),  # a loop on every chip
    # These have no file in `op_api`. Their definitions lie a folder higher.
    "_foreach_div_.ScalarList": Limits("nn:foreach_div_scalar_list/foreach_div_scalar_list_def", FLOATS),
    "_foreach_lerp_.Scalar": Limits("nn:foreach_lerp_scalar/foreach_lerp_scalar_def", FLOATS),
    "_foreach_norm.Scalar": Limits("nn:foreach_norm/foreach_norm_def", FLOATS),
    "_foreach_sqrt": Limits("nn:foreach_sqrt/foreach_sqrt_def", FLOATS),
    # For fp16's loss scale. Where a chip has no infinity, op-plugin reads the overflow flag and multiplies instead.
    "_amp_foreach_non_finite_check_and_unscale_": Limits(
        "nn:foreach_non_finite_check_and_unscale/foreach_non_finite_check_and_unscale_def", FLOATS
    ),
}
LIMITS = {name: limits for names, limits in _TABLE.items() for name in names.split()}

# These launch no kernel of their own: they allocate, read a value back, make a view, or end in `copy_`.
_WITHOUT_A_KERNEL = """empty.memory_format empty_strided empty_like new_empty_strided resize_ set_ set_.source_Tensor
    is_pinned _local_scalar_dense view_as_real view_as_complex clone"""
WITHOUT_A_KERNEL = set(_WITHOUT_A_KERNEL.split())
# Only torch's loss scaler sends this. torch-npu's own, for which that one stands in here, uses `mul_` and `add_`.
WITHOUT_A_KERNEL.add("_amp_update_scale_")

# No torch-npu that we install has a kernel for these, so torch takes them apart, and the parts are looked at.
_LEFT_TO_TORCH = """_foreach_mul_.Tensor _safe_softmax _unsafe_view argmax block_diag detach_ empty_permuted full_like
    index_add_ isinf isneginf masked_fill.Scalar new_empty new_full new_ones new_zeros scalar_tensor select_backward
    slice_backward softplus_backward"""
LEFT_TO_TORCH = set(_LEFT_TO_TORCH.split())

# torch takes these apart even before autograd sees them, but torch-npu has kernels of its own for them. Attention is
# one too, and has its own module.
_KEPT_WHOLE = """__ior__.Scalar __ior__.Tensor _pad_packed_sequence _weight_norm adaptive_avg_pool2d
    affine_grid_generator_backward argsort argsort.stable cdist conv_tbc_backward dropout dropout_ fft_fftshift
    fft_ifftshift fill_diagonal_ flatten_dense_tensors gru.input inverse inverse.out isclose isfinite kl_div l1_loss
    linalg_cholesky linalg_cholesky.out log_sigmoid log_sigmoid.out lstm.data lstm.input lstm_cell matmul matmul.out
    max.out min.out mish_backward multilabel_margin_loss multilabel_margin_loss.out nanmean.out one_hot pdist
    repeat_interleave.self_Tensor repeat_interleave.self_int silu_backward slogdet softmax.int stft where"""
KEPT_WHOLE = set(_KEPT_WHOLE.split())
