"""Dispatch, experts and combine as separate calls, for a scheduler that puts other work between them."""

from typing import Unpack

from torch import Tensor

from ep_moe.distributed.pending import Pending
from ep_moe.experts.adapters import Projection
from ep_moe.experts.weights import GateUp
from ep_moe.kernels import Backend
from ep_moe.pipeline import autograd
from ep_moe.pipeline.checks import ExpertOptions, check_call, needed_gradients
from ep_moe.pipeline.dispatcher import Dispatcher, abandon, admit, plan
from ep_moe.pipeline.functions import shared_errors
from ep_moe.pipeline.modes import Modes
from ep_moe.pipeline.recording import recorded
from ep_moe.transport.base import Plan, Transport
from ep_moe.transport.local import local_transport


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
        backend: Backend = "auto",
        **options: Unpack[ExpertOptions],
    ) -> None:
        with shared_errors(transport, x, w2):
            if transport.chunks > 1:
                raise ValueError("Phases runs one chunk; give each part of the tokens a Phases of its own")
            call = check_call(x, w13, w2, ids, weights, backend=backend, **options)
            if call.invariant:
                raise ValueError("Phases sums a row's experts before it returns, so it cannot be invariant")
        (self._chunk,), self._call = recorded(plan(admit(call, transport), call, transport, in_waves=False), call)
        self._modes = Modes.current(x.device.type)

    def dispatch(self) -> Pending[Tensor]:
        """Start to send the tokens. `[R, H]` will arrive, of which rows that no local expert wants are undefined."""
        with self._modes.restored():
            waves = self._chunk.dispatch_tokens(self._call.x, keep=True, as_fp8=False, may_wait_late=True)
        return self._modes.finishing(waves.arrivals[0])

    def experts(self, rows: Tensor) -> Tensor:
        """For each row that arrived, the weighted sum of its local experts' outputs, `[R, H]`."""
        ops, (grouping, weights, _), experts = self._chunk.ops, self._chunk.plan, self._call.experts
        here = Dispatcher(ops, local_transport(len(experts.w2)), Plan(grouping, weights, ()))
        try:
            with self._modes.restored():
                call = self._call._replace(x=rows, weights=weights, needs=needed_gradients(rows, weights, experts))
                return autograd.run([here], call).wait()
        except BaseException as error:
            abandon(self._chunk.transport, error)
            raise

    def combine(self, results: Tensor) -> Pending[Tensor]:
        """Start to send `results` back. The sum for each of this rank's tokens will arrive, `[T, H]`."""
        with self._modes.restored():
            return self._modes.finishing(self._chunk.combine(results))
