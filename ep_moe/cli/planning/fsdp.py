"""The buffers that FSDP2 holds during a step, as entries of a ledger."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ep_moe.autograd import in_backward
from ep_moe.cli.planning.ledger import Entry, Ledger
from ep_moe.cli.planning.terms import Part
from ep_moe.layer.model import expert_shards


@dataclasses.dataclass(eq=False)
class _Unit:
    """The weights that one call of `fully_shard` gathers together."""

    weights: Sequence[Tensor]
    ranks: int
    nbytes: int
    incoming: Entry | None = None  # This is the all-gather's output, from which the weights are copied.
    gathered: Entry | None = None


class FullyShardedBuffers:
    """Hooks the model, with the units of `ep-moe train --fsdp`. `sizes` has each weight's bytes before sharding."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Iterable[nn.Module],
        sizes: Mapping[Tensor, int],
        gpus: int,
        ep: int,
        ledger: Ledger,
    ) -> None:
        self._ledger = ledger
        self._forward_order: list[_Unit] = []
        self._last_incoming: Entry | None = None
        self._last_outgoing: Entry | None = None
        self._units: list[_Unit] = []
        shards = expert_shards(model).values()
        experts = [module for shard in shards for module in (shard, shard.wrapper) if module is not None]
        taken: set[Tensor] = set()
        for module in (*experts, *blocks, model):
            weights = [weight for weight in module.parameters() if weight not in taken]
            taken.update(weights)
            unit = _Unit(weights, gpus // ep if module in experts else gpus, sum(sizes[weight] for weight in weights))
            self._units.append(unit)
            module.register_forward_pre_hook(functools.partial(self._before_forward, unit))
            if module is not model:  # The backward starts with the root's weights, so they stay gathered.
                module.register_forward_hook(functools.partial(self._after_forward, unit))

    def ranks_by_weight(self) -> dict[Tensor, int]:
        return {weight: unit.ranks for unit in self._units for weight in unit.weights}

    def end_forward(self) -> None:
        self._ledger.release(self._last_incoming)
        if self._forward_order:
            self._fetch(self._forward_order[-1])

    def end_backward(self) -> None:
        """The root reduces its gradients now, and so does a unit whose input had no gradient."""
        for unit in self._units:
            self._reduce(unit)
        self._ledger.release(self._last_outgoing, *(unit.incoming for unit in self._units))

    def _before_forward(self, unit: _Unit, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        self._gather(unit)
        is_recomputed = in_backward()
        if is_recomputed or not (args and isinstance(args[0], Tensor) and args[0].requires_grad):
            return args
        # The view's gradient is complete when this unit's backward is, whatever else reads the input.
        view = args[0].view_as(args[0])
        view.register_hook(lambda _: self._reduce(unit))
        return view, *args[1:]

    def _after_forward(self, unit: _Unit, _: nn.Module, __: object, output: Any) -> None:
        if in_backward():
            return
        self._ledger.release(unit.gathered)
        unit.gathered = None
        previous = self._forward_order[-1] if self._forward_order else None
        self._forward_order.append(unit)
        hidden = output if isinstance(output, Tensor) else output[0]
        if hidden.requires_grad:
            hidden.register_hook(lambda _: self._before_backward(unit, previous))

    def _before_backward(self, unit: _Unit, previous: _Unit | None) -> None:
        self._gather(unit)
        if previous is not None:
            self._fetch(previous)

    def _fetch(self, unit: _Unit) -> None:
        if unit.ranks > 1 and unit.incoming is None and unit.gathered is None:
            unit.incoming = self._ledger.hold(Part.HOST, unit.nbytes)

    def _gather(self, unit: _Unit) -> None:
        """Even a unit of one rank copies its weights. A forward frees each all-gather's output one unit later."""
        if unit.gathered is not None:
            return
        self._fetch(unit)
        self._ledger.release(self._last_incoming)
        unit.gathered = self._ledger.hold(Part.HOST, unit.nbytes)
        self._last_incoming = unit.incoming
        unit.incoming = None
        if in_backward():
            self._ledger.release(self._last_incoming)

    def _reduce(self, unit: _Unit) -> None:
        """The gradients are copied into the reduce-scatter's input, which lives until the next unit's."""
        self._ledger.release(unit.gathered)
        unit.gathered = None
        gradients = [weight.grad for weight in unit.weights if weight.grad is not None]
        if not gradients:
            return
        nbytes = sum(gradient.nbytes for gradient in gradients)
        self._ledger.release(self._last_outgoing)
        self._last_outgoing = self._ledger.hold(Part.HOST, nbytes)
        for gradient in gradients:
            self._ledger.entry_of(gradient).part = Part.HOST
            self._ledger.release(self._ledger.entry_of(gradient))
        for weight in unit.weights:
            weight.grad = None
        self._ledger.hold(Part.GRADIENTS, nbytes // unit.ranks)
