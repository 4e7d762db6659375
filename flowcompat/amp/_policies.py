"""Which precision each public op gets under autocast, by device type and name."""

import enum


class Policy(enum.Enum):
    LOWER = enum.auto()  # the region's dtype
    FLOAT32 = enum.auto()
    WIDEST = enum.auto()  # the widest among the arguments
    INSIDE = enum.auto()  # a chain of other public ops, each of which follows its own policy
    UNSAFE = enum.auto()


_LOWER = """
    __matmul__ __rmatmul__ addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d convolution linear matmul mm prelu scaled_dot_product_attention vecdot multi_dot chain_matmul
"""
_FLOAT32 = """
    binary_cross_entropy_with_logits cdist cosine_embedding_loss cross_entropy hinge_embedding_loss huber_loss kl_div
    l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss nll_loss poisson_nll_loss prod
    smooth_l1_loss soft_margin_loss triplet_margin_loss
"""
_INSIDE = "multi_head_attention_forward lstm gru rnn_tanh rnn_relu"

_NAMES = {
    "cpu": {
        Policy.LOWER: f"{_LOWER} tensordot inner",
        Policy.FLOAT32: f"""{_FLOAT32}
            adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d binary_cross_entropy cholesky cholesky_ex
            cholesky_inverse cholesky_solve cond ctc_loss eig eigh eigvals eigvalsh fft fft2 fftn
            fractional_max_pool2d fractional_max_pool3d geqrf grid_sample grid_sampler hfft householder_product ifft
            ifft2 ifftn ihfft inv inv_ex inverse irfft irfft2 irfftn lstsq lu_solve matrix_rank max_pool3d
            max_unpool2d max_unpool3d nanquantile orgqr ormqr pad:reflect pad:replicate pinverse polar qr quantile
            rfft rfft2 rfftn solve stft svd svdvals tensorinv tensorsolve trace triangular_solve view_as_complex
        """,
        Policy.WIDEST: "cat index_copy stack",
        Policy.INSIDE: f"{_INSIDE} einsum lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    },
    "cuda": {
        Policy.LOWER: f"{_LOWER} addmv addr einsum mv lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
        Policy.FLOAT32: f"""{_FLOAT32}
            __pow__ __rpow__ __rtruediv__ acos asin cosh cosine_similarity cumprod cumsum dist erfinv exp expm1
            group_norm interpolate layer_norm log log10 log1p log2 log_softmax logsumexp matrix_norm norm normalize
            pdist pow reciprocal renorm rms_norm rsqrt sinh softmax softmin softplus sum tan vector_norm
        """,
        Policy.WIDEST: """
            addcdiv addcmul atan2 bilinear cross dot grid_sample grid_sampler index_put scatter_add tensordot vdot
        """,
        Policy.INSIDE: _INSIDE,
        Policy.UNSAFE: "binary_cross_entropy",
    },
}

POLICIES = {
    device: {name: policy for policy, names in table.items() for name in names.split()}
    for device, table in _NAMES.items()
}
