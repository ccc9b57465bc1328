"""What the choice of a kernel needs to know of a GPU."""

from typing import NamedTuple


class Hardware(NamedTuple):
    sms: int
    capability: tuple[int, int]  # An AMD GPU has zeros here.

    @property
    def is_amd(self) -> bool:
        return self.capability[0] == 0

    @property
    def uses_tma(self) -> bool:
        """True of Hopper and data-centre Blackwell, whose 227 KiB of shared memory also hold the large tiles."""
        return self.capability[0] in (9, 10)
