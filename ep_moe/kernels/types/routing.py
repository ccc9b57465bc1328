"""What the routing kernels know of a placement, and of the slots that may lend and borrow."""

from typing import NamedTuple

from torch import Tensor

EVEN = -2  # In a table of loans, this fills the rows of a node that lacks the `least_excess`.


class SplitTables(NamedTuple):
    """A placement, as the kernels read it. All tensors are int32.

    The entries are the placement's `S` slots, sorted by expert and then by rank. Each entry of a replicated expert also
    has a lane, which is its index in the shorter vectors that balance the load. `L`, twice the spare slots, is enough.
    """

    entries: Tensor  # [6, S] slot, expert, rank, the copy's number, the number of copies, and lane or -1
    replicas: Tensor  # [L] each lane's entry
    rounds: Tensor  # [rounds, 2, L] each lane's partner in that round, or itself; and the active lane of its rank

    @property
    def ranks(self) -> Tensor:
        return self.entries[2]


class LoanTables(NamedTuple):
    """The slots, as `plan_loans` reads them. Both tensors are int32."""

    starts: Tensor  # [ranks + 1] each rank's first slot, and the end
    homes: Tensor  # [2, S] each slot's rank, and its index there
    ranks_per_node: int
    most_on_a_rank: int
    scratch: int  # Each rank has this many scratch slots.


class LoanLimits(NamedTuple):
    """What a loan must gain. The defaults take every loan that evens the load.

    Attributes:
        least_excess: A node borrows only if its busiest rank has this many assignments more than its mean.
        least_rows: A loan must move this many assignments.
        deviations: The loads of its two ranks must differ by this many times the square root of the mean load, which
            is about what a load varies by under even routing.
    """

    least_excess: int = 0
    least_rows: int = 1
    deviations: int = 0
