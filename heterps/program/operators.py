"""The ATen operators that a stored program may call.

None reads a file, calls Python, draws random numbers or returns memory that it has not written.
Names are only ever added, so that a stored program stays readable.
"""

import functools

import torch
from torch._ops import OpOverload

_POINTWISE = """
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh bitwise_and bitwise_left_shift
    bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil celu clamp clamp_max clamp_min copy
    copysign cos cosh digamma div elu eq erf erfc erfinv exp exp2 expm1 fill floor floor_divide fmax
    fmin fmod frac ge gelu glu gt hardshrink hardsigmoid hardswish hardtanh heaviside hypot isclose
    isfinite isin isinf isnan isneginf isposinf le leaky_relu lerp lgamma log log10 log1p log2
    log_sigmoid logaddexp logical_and logical_not logical_or logical_xor logit __lshift__ lt
    masked_fill maximum minimum mish mul nan_to_num ne neg pow prelu reciprocal relu relu6 remainder
    round __rshift__ rsqrt rsub selu sgn sigmoid sign signbit silu sin sinh softplus softshrink sqrt
    square sub tan tanh threshold trunc where xlogy zero
"""
_SHAPES = """
    alias cat chunk clone constant_pad_nd contiguous detach diag_embed diagonal diagonal_copy expand
    flatten flip movedim narrow pad permute repeat reshape roll select slice split split_with_sizes
    squeeze stack t to _to_copy transpose tril triu unbind unflatten unfold unsqueeze view
"""
_FACTORIES = """
    arange eye full full_like linspace logspace new_full new_ones new_zeros ones ones_like
    scalar_tensor tril_indices triu_indices zeros zeros_like
"""
_REDUCTIONS = """
    all amax amin aminmax any argmax argmin argsort bucketize count_nonzero cummax cummin cumprod
    cumsum item kthvalue linalg_vector_norm _local_scalar_dense log_softmax logcumsumexp logsumexp
    masked_select max mean median min nansum nonzero norm prod searchsorted softmax sort std
    std_mean sum topk _unique2 var var_mean
"""
_LAYERS = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d addmm addmv
    avg_pool1d avg_pool2d baddbmm batch_norm bilinear binary_cross_entropy_with_logits bmm cdist
    conv1d conv2d cosine_similarity dot einsum fft_fft fft_ifft fft_irfft fft_rfft group_norm gru
    gru_cell imag layer_norm linear lstm lstm_cell matmul max_pool1d max_pool2d mm mse_loss mv polar
    real rms_norm rnn_relu rnn_tanh scaled_dot_product_attention vdot view_as_complex view_as_real
    _weight_norm
"""
# index_checks.py has a check for each of these.
_INDEXING = """
    _assert_async embedding embedding_bag gather index index_add index_copy index_fill index_put
    index_select one_hot repeat_interleave scatter scatter_add scatter_reduce
"""
POINTWISE, FACTORIES = frozenset(_POINTWISE.split()), frozenset(_FACTORIES.split())
_ALLOWED = frozenset(
    " ".join((_POINTWISE, _SHAPES, _FACTORIES, _REDUCTIONS, _LAYERS, _INDEXING)).split()
)
# Its result may have any size, so it is stored as `repeat_interleave.Tensor` and `index_select`.
_REFUSED = "repeat_interleave.self_Tensor"


def family(name: str) -> str:
    """`add` for `add.Tensor`, and for `add_.Tensor`, which works in place."""
    packet = name.partition(".")[0]
    return packet if packet.endswith("__") else packet.removesuffix("_")


def is_in_place(name: str) -> bool:
    return name.partition(".")[0] != family(name) != "detach"


@functools.lru_cache(maxsize=1024)
def allowed_operator(name: str) -> OpOverload | None:
    """None unless `name`, such as `add.Tensor`, is allowed and this torch has it."""
    packet_name, _, overload = name.partition(".")
    if family(name) not in _ALLOWED or name == _REFUSED:
        return None
    packet = getattr(torch.ops.aten, packet_name, None)
    if packet is None or overload not in packet.overloads():
        return None
    operator: OpOverload = getattr(packet, overload)
    # TorchScript has overloads of the same names for its own lists and strings.
    return operator if torch._C._dispatch_has_kernel(operator.name()) else None
