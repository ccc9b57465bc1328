"""The plain torch twin of every kernel, for CPUs and fp64. It syncs with the host and loops over experts."""

from ep_moe.kernels.torch_ops.exact import invariant_linear
from ep_moe.kernels.torch_ops.indices import group_by_key, group_presorted
from ep_moe.kernels.torch_ops.listed import send_listed, sum_listed
from ep_moe.kernels.torch_ops.loans import plan_loans
from ep_moe.kernels.torch_ops.matmul import (
    bias_gradient,
    count_sms,
    expansion_backward,
    matmul,
    plan_tiles,
    quantize_weight,
    shrink,
    swiglu_backward_matmul,
    swiglu_matmul,
    weight_gradient,
)
from ep_moe.kernels.torch_ops.matvec import matvec_sum, swiglu_matvec
from ep_moe.kernels.torch_ops.norm import normalize, normalize_backward
from ep_moe.kernels.torch_ops.peers import (
    address_to_peers,
    assert_agreement,
    barrier,
    copy_busy_rows,
    spread_to_peers,
    sum_to_peers,
)
from ep_moe.kernels.torch_ops.records import read_records, write_records
from ep_moe.kernels.torch_ops.route import route, route_backward
from ep_moe.kernels.torch_ops.rows import spread_rows, sum_rows
from ep_moe.kernels.torch_ops.split import choose_slots, cut_groups
from ep_moe.kernels.torch_ops.streams import (
    await_peers,
    gather_words,
    return_rows,
    send_copies,
    send_rows,
    swap_messages,
)
from ep_moe.kernels.torch_ops.waves import find_sections, find_waves, plan_returns, reorder_rows
from ep_moe.kernels.torch_ops.wire import address_tokens, dequantize_rows, quantize_rows

NAME = "torch"
