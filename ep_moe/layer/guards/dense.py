"""Checking that the weights which every rank holds whole are still equal on all."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import gather_objects
from ep_moe.layer.guards.audit import CLIPPING_REMEDY
from ep_moe.layer.guards.evidence import sample


def require_equal_weights(weights: Mapping[str, Tensor], group: ProcessGroup, device: torch.device) -> None:
    """A collective. A statistic over all parameters differs from rank to rank, so a tool that uses one splits these."""
    samples = [sample(weight).to(device) for weight in weights.values()]
    on_host = torch.cat(samples).cpu().split([len(values) for values in samples]) if samples else ()
    digests = {name: zlib.crc32(values.numpy().tobytes()) for name, values in zip(weights, on_host, strict=True)}
    first, *others = gather_objects(digests, group, device)
    for rank, theirs in enumerate(others, 1):
        differing = [name for name in first if theirs.get(name) != first[name]]
        if differing:
            raise RuntimeError(
                f"{differing[0]} should be equal on all ranks, but differs between ranks 0 and {rank} of the experts' "
                f"group. Something has treated the ranks differently, most often by a norm over all parameters: "
                f"{CLIPPING_REMEDY}"
            )
