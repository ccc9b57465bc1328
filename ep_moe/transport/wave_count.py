"""How many waves a call gets, and where they are cut.

The rule has an H100's rate of arithmetic, and the link's rate as measured or else as assumed. Near its threshold, a
wrong choice costs little either way.
"""

import bisect
import functools
from itertools import accumulate
from typing import NamedTuple

from ep_moe.config import WaveCount
from ep_moe.layout.slots import Slots

SMS = 132
RANKS_PER_NODE = 8  # A larger group is taken to cross a network, whatever its launcher says.
COUNTS = 1, 3, 5, 7  # Each count halves the first wave, down to one section. The even counts gain nothing.
_FLOPS = 600e12
_FLOPS_IN_FP32 = 40e12
_NVLINK_BYTES_PER_SECOND = 370e9
_NETWORK_BYTES_PER_SECOND = 50e9
_HOST_SECONDS_PER_WAVE = 150e-6  # The time to launch a wave shows only if the device is done sooner.
_STREAMED_WAVES = 3
_LEAST_STREAMED_WAVE_SECONDS = 0.8e-3  # With LoRA, a slow host takes about this long to launch a wave's backward.


class Sizes(NamedTuple):
    """The sizes of one chunk on one rank."""

    tokens: int
    top_k: int
    hidden: int
    intermediate: int
    itemsize: int
    fp8: bool  # The tokens are dispatched in fp8.
    waits_per_tile: bool = False  # The first GEMM may start while its rows still arrive.


def rate_of_link(measured: float | None, crosses_network: bool) -> float:
    """The bytes that a rank sends in a second."""
    return measured or (_NETWORK_BYTES_PER_SECOND if crosses_network else _NVLINK_BYTES_PER_SECOND)


def most_waves(asked: WaveCount, slots: Slots) -> int:
    """The most waves that any call can get."""
    if asked == "auto":
        return slots.sections if slots.world_size > 1 else 1
    return min(asked, slots.sections)


@functools.cache
def cut(sections: int, waves: int) -> tuple[int, ...]:
    """The section at which each wave starts, and the end. Their lengths go 1, 2, 3 and so on to the middle, and back.

    Nothing hides the first wave's dispatch or the last one's combine, and a wave can hide only a somewhat longer one's.
    """
    lengths = [min(wave + 1, waves - wave) for wave in range(waves)]
    starts = []
    for wave, start in enumerate(accumulate(lengths, initial=0)):
        section = round(sections * start / sum(lengths))
        starts.append(min(max(section, wave), sections - waves + wave))  # Every wave gets at least one section.
    return tuple(starts)


@functools.lru_cache(maxsize=1024)
def best_count(
    sizes: Sizes, ranks: int, sections: int, spare_sms: int, wave_overhead_seconds: float, link_rate: float
) -> int:
    """The count with the shortest forward under even routing, net of the spare SMs and of each wave's own cost."""
    gemms = _gemm_seconds(sizes)
    round_trip_bytes = (1 if sizes.fp8 else sizes.itemsize) + sizes.itemsize
    transfers = _link_seconds(sizes, ranks, link_rate, round_trip_bytes)

    def seconds(waves: int) -> float:
        if waves == 1:
            return gemms + transfers
        slowed_gemms = gemms * SMS / (SMS - spare_sms)
        first_share = cut(sections, waves)[1] / sections
        exposed = _link_seconds(sizes, ranks, link_rate, round_trip_bytes, first_share)
        on_device = max(slowed_gemms + exposed, slowed_gemms * first_share + transfers) + waves * wave_overhead_seconds
        return max(on_device, waves * _HOST_SECONDS_PER_WAVE)

    return min((min(count, sections) for count in COUNTS), key=seconds)


def streamed_count(sizes: Sizes, sections: int) -> int:
    """The count for streamed rows whose tiles cannot wait. One wave hides the combine, and more hide the dispatch."""
    is_long = _gemm_seconds(sizes) >= _STREAMED_WAVES * _LEAST_STREAMED_WAVE_SECONDS
    return min(_STREAMED_WAVES, sections) if is_long else 1


@functools.lru_cache(maxsize=1024)
def early_count(
    sizes: Sizes, ranks: int, sections: int, waves: int, link_rate: float = _NVLINK_BYTES_PER_SECOND
) -> int:
    """The first waves of a backward, whose GEMMs last until all of its rows have arrived. At most half, rounded up."""
    cuts = cut(sections, waves)
    needed = cuts[1] + sections * _link_seconds(sizes, ranks, link_rate, sizes.itemsize) / _gemm_seconds(sizes)
    return min(bisect.bisect_left(cuts, needed), (waves + 1) // 2)


def _gemm_seconds(sizes: Sizes) -> float:
    """The time of a forward's two GEMMs. The two that lead to the input's gradient take as long."""
    flops = 6 * sizes.tokens * sizes.top_k * sizes.hidden * sizes.intermediate
    return flops / (_FLOPS if sizes.itemsize <= 2 else _FLOPS_IN_FP32)


def chance_of_a_row(top_k: int, ranks: int, share: float = 1) -> float:
    """The chance that a token wants this `share` of one rank's experts, under even routing."""
    return 1 - (1 - share / ranks) ** top_k


def _link_seconds(sizes: Sizes, ranks: int, link_rate: float, bytes_per_value: int, share: float = 1) -> float:
    """The time to move the rows that want this `share` of a rank's experts."""
    rows = sizes.tokens * (ranks - 1) * chance_of_a_row(sizes.top_k, ranks, share)
    return rows * sizes.hidden * bytes_per_value / link_rate
