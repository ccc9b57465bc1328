"""How many waves a call gets, and where they are cut.

The rule is a model of an H100 node. Other GPUs have about the same ratio of arithmetic to link, and near its threshold
a wrong choice costs little either way.
"""

import bisect
import functools
from itertools import accumulate
from typing import NamedTuple

SMS = 132
_FLOPS, _FLOPS_IN_FP32 = 600e12, 40e12
_NVLINK, _NETWORK = 370e9, 50e9  # bytes a second
RANKS_PER_NODE = 8  # a larger group is taken to cross a network, whatever its launcher says
COUNTS = 1, 3, 5, 7  # each halves the first wave, down to one section; the even ones between gain nothing
_HOST_SECONDS_A_WAVE = 150e-6  # to launch it, which shows only if the device is done sooner


class Sizes(NamedTuple):
    """Of one chunk on one rank."""

    tokens: int
    top_k: int
    hidden: int
    intermediate: int
    itemsize: int
    fp8: bool  # on the way out


@functools.cache
def cut(sections: int, waves: int) -> tuple[int, ...]:
    """The section at which each wave starts, and the end. Their lengths go 1, 2, 3 and so on to the middle, and back.

    Nothing hides the first wave's dispatch or the last one's combine, and a wave can hide only a somewhat longer one's.
    """
    ends = list(accumulate((min(wave + 1, waves - wave) for wave in range(waves)), initial=0))
    return tuple(min(max(round(sections * end / ends[-1]), i), sections - waves + i) for i, end in enumerate(ends))


@functools.lru_cache(maxsize=1024)
def best_count(
    sizes: Sizes, ranks: int, sections: int, spare_sms: int, seconds_a_wave: float, crosses_network: bool
) -> int:
    """The count with the shortest forward under even routing, net of the spare SMs and of each wave's own cost."""
    gemms, there_and_back = _gemm_seconds(sizes), (1 if sizes.fp8 else sizes.itemsize) + sizes.itemsize

    def seconds(waves: int) -> float:
        transfers = _link_seconds(sizes, ranks, crosses_network, there_and_back)
        if waves == 1:
            return gemms + transfers
        slowed, first = gemms * SMS / (SMS - spare_sms), cut(sections, waves)[1] / sections
        exposed = _link_seconds(sizes, ranks, crosses_network, there_and_back, first)
        on_device = max(slowed + exposed, slowed * first + transfers) + waves * seconds_a_wave
        return max(on_device, waves * _HOST_SECONDS_A_WAVE)

    return min((min(count, sections) for count in COUNTS), key=seconds)


@functools.lru_cache(maxsize=1024)
def early_count(sizes: Sizes, ranks: int, sections: int, waves: int, crosses_network: bool = False) -> int:
    """The first waves of a backward, whose GEMMs last until all of its rows have arrived. At most half, rounded up."""
    cuts = cut(sections, waves)
    needed = cuts[1] + sections * _link_seconds(sizes, ranks, crosses_network, sizes.itemsize) / _gemm_seconds(sizes)
    return min(bisect.bisect_left(cuts, needed), (waves + 1) // 2)


def _gemm_seconds(sizes: Sizes) -> float:
    """Of a forward, or of the two that lead to the input's gradient."""
    tokens, top_k, hidden, intermediate, itemsize, _ = sizes
    return 6 * tokens * top_k * hidden * intermediate / (_FLOPS if itemsize <= 2 else _FLOPS_IN_FP32)


def _link_seconds(sizes: Sizes, ranks: int, crosses_network: bool, bytes_a_value: int, share: float = 1) -> float:
    """Of the rows that want this `share` of a rank's experts."""
    rows = sizes.tokens * (ranks - 1) * (1 - (1 - share / ranks) ** sizes.top_k)
    return rows * sizes.hidden * bytes_a_value / (_NETWORK if crosses_network else _NVLINK)
