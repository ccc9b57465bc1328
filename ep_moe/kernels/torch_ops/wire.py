"""What crosses the wire: the records of the transports with fixed shapes, and rows in fp8."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ep_moe.formats import FP8_BLOCK, FP8_MAX
from ep_moe.kernels.checks import invalid_ids
from ep_moe.kernels.types import FP8_MIN_PEAK, Fp8Rows, as_integers, fp8_row_layout


def address_tokens(
    ids: Tensor, weights: Tensor, homes: Tensor, ranks: int, share: int, tally: Tensor
) -> tuple[Tensor, Tensor]:
    """Give token `t` row `t` of the `share` rows that go to each rank.

    `homes [2, E]` has each expert's rank, and its index there. Returns `positions [T, K]` among those
    `ranks * share` rows, once for each destination and otherwise -1; and `records [ranks, 2, share, K]`: the bits of
    `weights`, and the index of each assignment's expert on that rank, or -1. An invalid id becomes -2 for every rank.
    Adds the number of assignments and of rows to the first two entries of `tally`.
    """
    tokens, top_k = ids.shape
    invalid = invalid_ids(ids, homes.shape[1])
    rank, local = pad(homes, (0, 1), value=-1)[:, ids.masked_fill(invalid, -1)]
    repeats = (rank[:, :, None] == rank[:, None, :]).tril(-1).any(2)
    token, peer = (torch.arange(n, dtype=torch.int32, device=ids.device)[:, None] for n in (tokens, ranks))
    positions = (rank * share + token).masked_fill(repeats | (rank < 0), -1)
    records = as_integers(weights).new_full((ranks, 2, share, top_k), -1)
    records[:, 0] = 0
    records[:, 0, :tokens] = as_integers(weights)
    records[:, 1, :tokens] = local.masked_fill(rank != peer[:, None], -1).masked_fill(invalid, -2)
    tally[:2] += torch.stack([(rank >= 0).sum(), (positions >= 0).sum()])
    return positions.contiguous(), records


def quantize_rows(x: Tensor) -> Fp8Rows:
    """Each row as bytes: its values in e4m3, then an fp32 scale for each 128 of them. See `fp8_row_layout`."""
    tokens, width = x.shape
    blocks, _, row_bytes = fp8_row_layout(width)
    values = pad(x.float(), (0, blocks * FP8_BLOCK - width)).reshape(tokens, blocks, FP8_BLOCK)
    scales = values.abs().amax(2).clamp(min=FP8_MIN_PEAK) * (1 / FP8_MAX)
    rows = Fp8Rows(x.new_zeros(tokens, row_bytes, dtype=torch.uint8), width, x.dtype)
    scaled = (values * scales.reciprocal()[..., None]).flatten(1)[:, :width]
    rows.packed[:, :width] = scaled.to(torch.float8_e4m3fn).view(torch.uint8)
    rows.scales[:, :blocks] = scales
    return rows


def dequantize_rows(rows: Fp8Rows, positions: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Undo `quantize_rows`. Rows whose `positions` are all -1 may be left as they are."""
    packed, width, dtype, _ = rows
    values = packed[:, :width].view(torch.float8_e4m3fn).float()
    values *= rows.scales.repeat_interleave(FP8_BLOCK, dim=1)[:, :width]
    return values.to(dtype) if out is None else out.copy_(values)
