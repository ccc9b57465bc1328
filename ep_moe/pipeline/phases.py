"""Dispatch, experts and combine as separate calls, for a scheduler that puts other work between them."""

from typing import Any

from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.experts.adapters import Projection
from ep_moe.experts.weights import GateUp
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.autograd import run_sorted
from ep_moe.pipeline.borrowing.recording import with_borrowed
from ep_moe.pipeline.chunk import plan_chunks
from ep_moe.pipeline.functions import runner_across_ranks
from ep_moe.pipeline.modes import Modes
from ep_moe.pipeline.recording import recorded
from ep_moe.transport.base import Plan, Transport


class Phases:
    """One call of `expert_parallel`, with its arguments. Building it checks and plans the call, and is a collective.

    Every rank then calls `dispatch`, `experts` and `combine` in that order. Each is an autograd node of its own, and
    runs under the grad mode and the autocast in which the call was built.
    """

    def __init__(
        self,
        x: Tensor,
        w13: GateUp,
        w2: Projection,
        ids: Tensor,
        weights: Tensor,
        transport: Transport,
        *,
        b13: Tensor | None = None,
        b2: Tensor | None = None,
        **options: Any,
    ) -> None:
        self._options = ExpertOptions(**options)
        runner = runner_across_ranks(self._options, transport, x, w2, for_phases=True)
        call = runner.admit(x, ids, weights, w13, w2, b13, b2)
        form = call.form._replace(signature=call.form.signature._replace(waves=1), sends_ahead=False)
        if transport.borrow == "auto":  # Autograd records these calls, so borrowing would keep a copy of the weights.
            form = form._replace(loan_terms=None)
        call = call._replace(form=form)
        (self._chunk,), self._call = recorded(plan_chunks(call, runner.layer), call)
        self._modes = Modes.current(x.device.type)

    def dispatch(self) -> Pending[Tensor]:
        """Start to send the tokens. `[R, H]` will arrive, of which rows that no local expert wants are undefined."""
        chunk = self._chunk
        dispatch = chunk.dispatch_through_fp8 if chunk.transport.fp8 else chunk.dispatch
        with self._modes.restored():
            exchange = dispatch(self._call.x, True)  # The rows are kept, since another call may dispatch meanwhile.
        return self._modes.finishing(exchange.arrivals[0])

    def experts(self, rows: Tensor) -> Tensor:
        """For each row that arrived, the weighted sum of its local experts' outputs, `[R, H]`."""
        grouping, weights, _ = self._chunk.plan
        experts = self._call.experts
        try:
            with self._modes.restored():
                if self._chunk.loans is not None:
                    courier = self._chunk.courier(self._call.form)
                    experts = with_borrowed(courier, self._chunk.transport.slots.local_count, experts)
                return run_sorted(self._options, rows, Plan(grouping, weights, ()), experts)
        except BaseException as error:
            self._chunk.transport.handshake.abandon(error)
            raise

    def combine(self, results: Tensor) -> Pending[Tensor]:
        """Start to send `results` back. The sum for each of this rank's tokens will arrive, `[T, H]`."""
        with self._modes.restored():
            return self._modes.finishing(self._chunk.combine_reduced(results))
