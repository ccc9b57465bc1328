"""What the transports hand to their kernels."""

from typing import NamedTuple

from torch import Tensor

from ep_moe.kernels.types.grouping import Grouping

# Sent bytes are counted in several counters, so that the programs that add to them seldom collide.
BYTE_COUNTERS = 128
# A rank's experts are cut into at most this many sections. A wave is a run of sections.
SECTIONS = 16


class Listed(NamedTuple):
    """The assignments in the groups from `first` up to `end`. Only the device knows how many they are."""

    grouping: Grouping
    first: int
    end: int


class Returns(NamedTuple):
    """How each of `R` rows goes back. Most rows have one term, which needs no sum and is scaled as it is sent."""

    # [R, 2] The first key is the row's last wave. The second is that plus the number of waves, if the row has several
    # terms. A key that does not apply is -1.
    keys: Tensor
    sources: Tensor  # [R] the position of the row's last term, which the sum of several terms overwrites
    scales: Tensor  # [R] the routing weight of the row's only term, or 1


class Inbox(NamedTuple):
    """Symmetric memory: each rank has a buffer, in which every rank may write its own block of `share` rows."""

    rows: Tensor  # [planes * ranks * share, width] this rank's buffer
    peers: tuple[Tensor, ...]  # every rank's buffer
    # [ranks] int64. The address of this rank's first block in each buffer is a multiple of 16, if a row's bytes are.
    addresses: Tensor
    share: int
    rank: int
