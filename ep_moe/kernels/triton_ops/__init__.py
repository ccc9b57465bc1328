"""The Triton kernels. Each function has a twin in `torch_ops`, which documents it. None syncs with the host."""

from ep_moe.kernels.triton_ops.barrier import assert_agreement, barrier
from ep_moe.kernels.triton_ops.bias_gradient import bias_gradient
from ep_moe.kernels.triton_ops.fp8_weight_gradient import quantize_columns_beside
from ep_moe.kernels.triton_ops.group import group_by_key
from ep_moe.kernels.triton_ops.linear import invariant_linear
from ep_moe.kernels.triton_ops.listed import send_listed, sum_listed
from ep_moe.kernels.triton_ops.low_rank import expansion_backward, shrink
from ep_moe.kernels.triton_ops.matmul import matmul
from ep_moe.kernels.triton_ops.matvec import matvec_sum, swiglu_matvec
from ep_moe.kernels.triton_ops.mxfp4_mlp import mxfp4_mlp
from ep_moe.kernels.triton_ops.permute import permute_indices
from ep_moe.kernels.triton_ops.presorted import group_presorted
from ep_moe.kernels.triton_ops.quantize_weight import quantize_weight, quantize_weight_beside
from ep_moe.kernels.triton_ops.records import read_records, write_records
from ep_moe.kernels.triton_ops.route import route, route_backward
from ep_moe.kernels.triton_ops.rows import copy_busy_rows, spread_rows, spread_to_peers, sum_rows, sum_to_peers
from ep_moe.kernels.triton_ops.runtime import count_sms, unsupported_reason
from ep_moe.kernels.triton_ops.split import choose_slots, cut_groups
from ep_moe.kernels.triton_ops.swiglu import swiglu, swiglu_backward
from ep_moe.kernels.triton_ops.swiglu_backward_matmul import swiglu_backward_matmul
from ep_moe.kernels.triton_ops.swiglu_matmul import swiglu_matmul
from ep_moe.kernels.triton_ops.tiles import plan_tiles
from ep_moe.kernels.triton_ops.waves import find_sections, find_waves, plan_returns, reorder_rows
from ep_moe.kernels.triton_ops.weight_gradient import weight_gradient
from ep_moe.kernels.triton_ops.wire import address_to_peers, address_tokens, dequantize_rows, quantize_rows

NAME = "triton"
