"""The values that the backends take and return."""

from ep_moe.kernels.types.communication import BYTE_COUNTERS, SECTIONS, Inbox, Listed, Returns
from ep_moe.kernels.types.dtypes import accumulator_dtype, as_integers, dtype_max
from ep_moe.kernels.types.flexpoint import CHECKSUM_STRIDE, Flexpoint
from ep_moe.kernels.types.fp8 import FP8_MIN_PEAK, Fp8Columns, Fp8Rows, Rows, SortedRows, fp8_row_layout
from ep_moe.kernels.types.gemm import RANK_MULTIPLE, Backpropagated, LowRank, TilePlan, Weight, split_gate_up
from ep_moe.kernels.types.grouping import Grouping, UnreducedRows
from ep_moe.kernels.types.hardware import Hardware
from ep_moe.kernels.types.norm import Norm, ThroughNorm
from ep_moe.kernels.types.routing import LoanLimits, LoanTables, SplitTables
from ep_moe.kernels.types.streams import Buffers, Copies, Copy, Departures, Peers, Signals, Target, Transfer

__all__ = [
    "BYTE_COUNTERS",
    "CHECKSUM_STRIDE",
    "FP8_MIN_PEAK",
    "RANK_MULTIPLE",
    "SECTIONS",
    "Backpropagated",
    "Buffers",
    "Copies",
    "Copy",
    "Departures",
    "Flexpoint",
    "Fp8Columns",
    "Fp8Rows",
    "Grouping",
    "Hardware",
    "Inbox",
    "Listed",
    "LoanLimits",
    "LoanTables",
    "LowRank",
    "Norm",
    "Peers",
    "Returns",
    "Rows",
    "Signals",
    "SortedRows",
    "SplitTables",
    "Target",
    "ThroughNorm",
    "TilePlan",
    "Transfer",
    "UnreducedRows",
    "Weight",
    "accumulator_dtype",
    "as_integers",
    "dtype_max",
    "fp8_row_layout",
    "split_gate_up",
]
