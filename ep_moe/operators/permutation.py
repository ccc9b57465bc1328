"""`generate_permute_indices`, for callers that exchange a row for each assignment themselves."""

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.config import require_positive
from ep_moe.kernels import Backend


def generate_permute_indices(
    tokens_per_expert_group: Tensor,
    experts_per_rank: int,
    num_ranks: int,
    max_len: int,
    alignment: int,
    use_cpu: bool = False,
    *,
    pad_empty: bool = True,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """The order that groups received rows by local expert.

    Args:
        tokens_per_expert_group: Counts, `[num_ranks * experts_per_rank]`, in the order of the received rows:
            source rank major.
        experts_per_rank: The number of local experts.
        num_ranks: The number of source ranks.
        max_len: The length of the result, which must hold every padded group.
        alignment: Each group is padded to a multiple of this.
        use_cpu: Compute with plain torch on the CPU. The results still land on the counts' device.
        pad_empty: Give an expert with no rows one `alignment` of padding.
        backend: As in `fused_experts`.

    Returns:
        Int32 `permuted_indices [max_len]`, where each group lists its rows source by source and then -1;
        the padded size of each group; and the end of each group.
    """
    counts = tokens_per_expert_group
    require_positive(num_ranks=num_ranks, alignment=alignment)
    if not 0 <= max_len < 2**31:
        raise ValueError(f"max_len must be in [0, 2**31), not {max_len}")
    if counts.is_floating_point():
        raise TypeError(f"token counts must be integers, not {counts.dtype}")
    if counts.numel() != num_ranks * experts_per_rank:
        raise ValueError(f"{num_ranks} ranks of {experts_per_rank} experts need as many counts, not {counts.numel()}")
    table = (counts.cpu() if use_cpu else counts).reshape(num_ranks, experts_per_rank)
    ops = kernels.select_drop_ins("torch" if use_cpu else backend, table.device, torch.int32)
    indices, sizes, ends = ops.permute_indices(table, max_len, alignment, alignment * pad_empty)
    return indices.to(counts.device), sizes.to(counts.device), ends.to(counts.device)
