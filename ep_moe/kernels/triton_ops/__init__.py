"""The Triton kernels. Each function has a twin in `torch_ops`, which documents it. None syncs with the host."""

from ep_moe.kernels.triton_ops.communication.barrier import assert_agreement, barrier
from ep_moe.kernels.triton_ops.communication.copies import send_copies
from ep_moe.kernels.triton_ops.communication.listed import send_listed, sum_listed
from ep_moe.kernels.triton_ops.communication.messages import gather_words, swap_messages
from ep_moe.kernels.triton_ops.communication.records import read_records, write_records
from ep_moe.kernels.triton_ops.communication.signals import await_peers
from ep_moe.kernels.triton_ops.communication.streams import return_rows, send_rows
from ep_moe.kernels.triton_ops.communication.waves import find_sections, find_waves, plan_returns, reorder_rows
from ep_moe.kernels.triton_ops.communication.wire import address_to_peers, address_tokens
from ep_moe.kernels.triton_ops.gemm.bias_gradient import bias_gradient
from ep_moe.kernels.triton_ops.gemm.fp8_weight_gradient import quantize_columns_beside
from ep_moe.kernels.triton_ops.gemm.low_rank import expansion_backward, shrink
from ep_moe.kernels.triton_ops.gemm.matmul import matmul
from ep_moe.kernels.triton_ops.gemm.matvec import matvec_sum, swiglu_matvec
from ep_moe.kernels.triton_ops.gemm.quantize_weight import quantize_weight, quantize_weight_beside
from ep_moe.kernels.triton_ops.gemm.swiglu_backward_matmul import swiglu_backward_matmul
from ep_moe.kernels.triton_ops.gemm.swiglu_matmul import swiglu_matmul
from ep_moe.kernels.triton_ops.gemm.tiles import plan_tiles
from ep_moe.kernels.triton_ops.gemm.weight_gradient import weight_gradient
from ep_moe.kernels.triton_ops.norm import normalize, normalize_backward
from ep_moe.kernels.triton_ops.permute.fp8_rows import dequantize_rows, quantize_rows
from ep_moe.kernels.triton_ops.permute.group import group_by_key
from ep_moe.kernels.triton_ops.permute.presorted import group_presorted
from ep_moe.kernels.triton_ops.permute.rows import copy_busy_rows, spread_rows, spread_to_peers, sum_rows, sum_to_peers
from ep_moe.kernels.triton_ops.routing.linear import invariant_linear
from ep_moe.kernels.triton_ops.routing.loans import plan_loans
from ep_moe.kernels.triton_ops.routing.route import route, route_backward
from ep_moe.kernels.triton_ops.routing.split import choose_slots, cut_groups
from ep_moe.kernels.triton_ops.runtime import count_sms, unsupported_reason

NAME = "triton"
