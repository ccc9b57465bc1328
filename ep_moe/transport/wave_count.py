"""How many waves a call gets, and where they are cut.

The rule is a model of an H100 node. Other GPUs have about the same ratio of arithmetic to link, and near its threshold
a wrong choice costs little either way.
"""

import functools
from itertools import accumulate
from typing import NamedTuple

SMS = 132
_FLOPS, _FLOPS_IN_FP32 = 600e12, 40e12
_NVLINK, _NETWORK, _RANKS_A_NODE = 370e9, 50e9, 8  # bytes a second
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
def best_count(sizes: Sizes, ranks: int, sections: int, spare_sms: int, seconds_a_wave: float) -> int:
    """The count with the shortest forward under even routing, net of the spare SMs and of each wave's own cost."""
    tokens, top_k, hidden, intermediate, itemsize, fp8 = sizes
    gemms = 6 * tokens * top_k * hidden * intermediate / (_FLOPS if itemsize <= 2 else _FLOPS_IN_FP32)
    rate = _NVLINK if ranks <= _RANKS_A_NODE else _NETWORK

    def transfers(share: float) -> float:
        """The seconds there and back of the rows that want this share of a rank's experts."""
        rows = tokens * (ranks - 1) * (1 - (1 - share / ranks) ** top_k)
        return rows * hidden * ((1 if fp8 else itemsize) + itemsize) / rate

    def seconds(waves: int) -> float:
        if waves == 1:
            return gemms + transfers(1)
        slowed, first = gemms * SMS / (SMS - spare_sms), cut(sections, waves)[1] / sections
        on_device = max(slowed + transfers(first), slowed * first + transfers(1)) + waves * seconds_a_wave
        return max(on_device, waves * _HOST_SECONDS_A_WAVE)

    return min((min(count, sections) for count in COUNTS), key=seconds)
