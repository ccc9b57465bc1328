"""The kind of module that holds one rank's experts and runs them. Training tools and hosts find them by it."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ep_moe.dtensors import is_dtensor
from ep_moe.experts.adapters import Projection
from ep_moe.experts.weights import GateUp
from ep_moe.kernels.types import Norm
from ep_moe.layer import hosts
from ep_moe.layer.guards.guarded import GuardedExperts
from ep_moe.layer.guards.optimizers import watch_optimizers_of
from ep_moe.layout.expert_layout import ExpertLayout
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.runner import ExpertRunner
from ep_moe.transport.base import Transport


class DataParallel(NamedTuple):
    """The ranks that hold the same experts as this one, once a host has named them."""

    groups: tuple[ProcessGroup, ...] = ()

    def __deepcopy__(self, memo: object) -> "DataParallel":
        return self  # A group cannot be copied.


class ExpertShard(GuardedExperts):
    """Called as `shard(x, ids, weights)`. A subclass calls `attach` once, and its `forward` calls `run`.

    Attributes:
        runner: Runs the experts, with the options and over the transport that `attach` was given.
        ranks_per_loss: Under tensor parallelism, the tokens of this many ranks make up one loss.
        is_in_pipeline: Whether the model is a stage of a pipeline. A guard sets it in its first forward as one.
        choice_observers: Each is called with the `ids` of every call, as to count the experts' load.
    """

    runner: ExpertRunner
    ranks_per_loss = 1
    data_parallel = DataParallel()
    is_in_pipeline = False
    choice_observers: tuple[Callable[[Tensor], None], ...] = ()

    def attach(self, num_experts: int, transport: Transport | None, options: ExpertOptions) -> None:
        """Raises if the options do not combine. With no `transport`, this module holds all `num_experts`."""
        if "runner" in vars(self):
            layer = self.runner.layer
        else:
            layer = 0 if transport is None else transport.handshake.number_layer()
        self.hold(num_experts, ExpertRunner(options, transport, layer))

    def hold(self, num_experts: int, runner: ExpertRunner) -> None:
        """`attach`, for a caller that has built the runner itself."""
        self.runner = runner
        self.layout = ExpertLayout(num_experts) if runner.transport is None else runner.transport.layout
        self._enrol()

    @property
    def transport(self) -> Transport | None:
        return self.runner.transport

    @transport.setter
    def transport(self, transport: Transport | None) -> None:
        """The new transport must give this rank the same experts."""
        self.attach(self.layout.num_experts, transport, self.runner.options)

    @functools.cached_property
    def copies(self) -> "Copies":
        return Copies()

    def run(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        w13: GateUp,
        w2: Projection,
        b13: Tensor | None = None,
        b2: Tensor | None = None,
        norm: Norm | None = None,
        meanwhile: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """Run weights that `local_weight` gave.

        `meanwhile` runs while the results travel back, and what it returns is added to them.
        """
        runner = self.runner
        for guard in hosts.call_guards:
            guard(self)
        pending = runner.start(x, ids, weights, w13, w2, b13, b2, norm)
        for observe in self.choice_observers:
            observe(ids)
        if meanwhile is None:
            out = pending.wait()
        elif runner.transport is None:  # Nothing travels. The order of the two decides how the tokens' gradient rounds.
            out = pending.wait() + meanwhile()
        else:
            out = meanwhile() + pending.wait()
        # The call has shown that all ranks are here. A transport with a `max_tokens` promises not to sync.
        transport = runner.transport
        may_audit = self.layout.is_split and self.is_audited and not torch.compiler.is_compiling()
        # Compiled code never audits, and dynamo may give up on it on some ranks alone.
        if may_audit and transport and transport.max_tokens is None and not transport.handshake.order.is_compiled:
            audit = self.audit
            audit.calls += 1
            if audit.calls >= audit.next_due:
                audit.run_when_due(self, x.device)
        return out

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._enrol()

    def _enrol(self) -> None:
        self.layout.modules.add(self)
        if self.layout.is_split:
            watch_optimizers_of(self)
        if self.layout.is_movable:
            self.copies.add(self)


class Copies:
    """A module of experts and its deep copies, such as an EMA, which must all keep one placement."""

    def __init__(self) -> None:
        self._members: weakref.WeakKeyDictionary[ExpertShard, None] = weakref.WeakKeyDictionary()

    def add(self, shard: ExpertShard) -> None:
        self._members[shard] = None

    def __iter__(self) -> Iterator[ExpertShard]:
        """In the order in which they were made, which is the same on all ranks."""
        return iter(list(self._members))

    def __deepcopy__(self, memo: object) -> Self:
        return self


def local_weight(module: nn.Module, name: str) -> Any:
    """The module's tensor of that name, or None. Of a DTensor, this rank's part."""
    tensor: Any = getattr(module, name, None)
    if tensor is None or type(tensor) is nn.Parameter:
        return tensor
    return tensor.to_local() if is_dtensor(tensor) else tensor
