"""DDP for a model whose experts are spread over ranks."""

import copy
import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel.distributed import _find_tensors
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from ep_moe.distributed.ranks import Ranks
from ep_moe.dtensors import is_dtensor
from ep_moe.integrations.guards import refuse_ddp
from ep_moe.integrations.private.torch import DDP
from ep_moe.integrations.subclassing import overrides
from ep_moe.layer.guards.audit import is_capturing, is_due
from ep_moe.layer.guards.dense import require_equal_weights
from ep_moe.layer.model import audit_experts
from ep_moe.layer.ownership import adapter_weights, expert_tensors, expert_weights
from ep_moe.layer.shard import ExpertShard
from ep_moe.routing.router import Router
from ep_moe.training.reduction import shards_on_mesh, share_overflows

DDP.require()

__all__ = ["DistributedDataParallel"]
_at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback
_hooks = WeakIdKeyDictionary()  # Each expert weight's hooks are here, so that one reducer can take it from another.
_PLACEHOLDER = "ep_moe_ddp_placeholder"
_FIRST_AUDITED_CALLS = 8


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """torch's class, with its options. `mesh` lays out all its ranks as (data-parallel, the experts' group).

    Every gradient, an expert's too, is that of the mean of the ranks' losses.
    """

    knows_experts = True  # The guards let this class pass.

    def __init__(self, module: nn.Module, mesh: DeviceMesh, **ddp_options: Any) -> None:
        reducer = _ExpertReducer(module, mesh)
        if any(map(is_dtensor, reducer.weights())):
            raise ValueError("FSDP2 already holds this model's experts; use one host, or move through a checkpoint")
        with _dense_view(module, reducer.shards):
            super().__init__(module, **ddp_options)
        if self.process_group.size() != mesh.size():
            raise ValueError(f"the mesh has {mesh.size()} ranks, but DDP's group has {self.process_group.size()}")
        reducer.equalize(weights_too=ddp_options.get("init_sync", True))
        self._expert_reducer = reducer
        self._calls = 0
        for shard in reducer.shards:
            shard.audit.may_be_set_by_hand = False  # Training must not start from experts that repeat by accident.
        weakref.finalize(self, reducer.detach)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._refuse_an_outer_ddp()
        out = super().forward(*inputs, **kwargs)
        if torch.is_grad_enabled():  # As for the dense weights, the forward decides whether `no_sync` applies.
            self._expert_reducer.expect_backward(out, self.require_backward_grad_sync)
        self._audit()
        return out

    @torch._disable_dynamo
    def _audit(self) -> None:
        """Now and then, raise if a tool has split the dense weights or mixed the experts."""
        self._calls += 1
        if not is_due(self._calls, _FIRST_AUDITED_CALLS):
            return
        reducer = self._expert_reducer
        device = next(self.module.parameters()).device
        if all(shard.is_split and shard.is_audited for shard in reducer.shards) and not is_capturing(device):
            audit_experts(self.module)
            experts = reducer.weights()
            dense = {
                name: weight
                for name, weight in self.module.named_parameters()
                if weight.requires_grad and weight not in experts and name not in self.parameters_to_ignore
            }
            require_equal_weights(dense, reducer.ep_group, device)

    @torch._disable_dynamo
    def _refuse_an_outer_ddp(self) -> None:
        """accelerate adds one to any model."""
        outer = nn.parallel.DistributedDataParallel._active_ddp_module
        if outer is None or isinstance(outer, DistributedDataParallel):
            return
        if self._expert_reducer.ep_group.size() > 1 and self in outer.module.modules():
            refuse_ddp()

    def __setstate__(self, state: dict[str, Any]) -> None:
        with _dense_view(state["_modules"]["module"], state["_expert_reducer"].shards):
            super().__setstate__(state)

    @overrides
    def _check_global_requires_backward_grad_sync(self, is_joined_rank: bool) -> Any:
        """Under `join`, every rank comes here once a step, whether or not it has a batch."""
        joined = torch.tensor(float(is_joined_rank), device=self.device)
        dist.all_reduce(joined, group=self.process_group)
        if joined:
            raise RuntimeError(
                "join cannot stand in for a rank that has run out of batches, since the others need its experts; "
                "give every rank the same number of batches, as DistributedSampler does"
            )
        return super()._check_global_requires_backward_grad_sync(is_joined_rank)


@contextmanager
def _dense_view(module: Any, shards: list[ExpertShard]) -> Iterator[None]:
    """While torch builds its reducer, hide what differs between ranks. The module is then as it was."""
    own: set[Tensor] = {tensor for shard in shards for tensor in expert_tensors(shard).values()}
    own.update(counter for part in module.modules() if isinstance(part, Router) for counter in part.counters())
    tensors = *module.named_parameters(remove_duplicate=False), *module.named_buffers()
    ignored = list(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    hidden = ignored + [name for name, tensor in tensors if tensor in own]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, hidden)
    if not any(weight.requires_grad for weight in set(module.parameters()) - own):  # torch insists on one.
        placeholder = nn.Parameter(torch.zeros(1, device=next(module.parameters()).device))
        module.register_parameter(_PLACEHOLDER, placeholder)
    try:
        yield
    finally:
        module._ddp_params_and_buffers_to_ignore = ignored
        module._parameters.pop(_PLACEHOLDER, None)


def _keep_first_copies(tensor: Tensor, shard: ExpertShard) -> None:
    """Give each replica of an expert the values of its first."""
    if shard.layout.has_replicas:
        is_first = shard.layout.slots.tables(tensor.device).is_first_copy
        shard.layout.sum_replicas(tensor.mul_(is_first.view(-1, *[1] * (tensor.dim() - 1))))


class _ExpertReducer:
    """Its hooks are on the weights only from a wrapper's forward to the end of that forward's backward."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        self.model = model
        self.mesh = mesh
        self.shards = shards_on_mesh(model, mesh)
        self.dp_group = mesh.get_group(0)
        self.ep_group = mesh.get_group(1)
        self.syncs = True
        self.handles: list[RemovableHandle] = []
        self.averages: dict[Tensor, Any] = {}  # These all-reduces are in flight.

    def __deepcopy__(self, memo: dict[int, Any]) -> "_ExpertReducer":
        return _ExpertReducer(copy.deepcopy(self.model, memo), self.mesh)

    def weights(self) -> dict[Tensor, ExpertShard]:
        """Asked anew at each step, since users unfreeze and replace them."""
        return {weight: shard for shard in self.shards for weight in expert_weights(shard).values()}

    def equalize(self, weights_too: bool) -> None:
        if self.dp_group.size() > 1:
            layouts = Ranks(self.dp_group).on_each(lambda: [shard.layout.placement for shard in self.shards])
            if any(layout != layouts[0] for layout in layouts):
                raise ValueError("the data-parallel copies of a layer must have the same placement")
            for shard in self.shards if weights_too else ():
                for tensor in expert_tensors(shard).values():
                    dist.broadcast(tensor.detach(), group=self.dp_group, group_src=0)
        for shard in self.shards if weights_too else ():
            for weight in adapter_weights(shard).values():  # It is random, and ranks often have their own seeds.
                _keep_first_copies(weight.detach(), shard)

    @torch._disable_dynamo
    def expect_backward(self, out: object, syncs: bool) -> None:
        self.syncs = syncs
        self.attach()
        outputs = [tensor for tensor in _find_tensors(out) if tensor.grad_fn is not None]
        if outputs:
            torch.autograd.graph.register_multi_grad_hook(outputs, self.start_backward, mode="any")

    def attach(self) -> None:
        self.detach()
        for weight, shard in self.weights().items():
            if not weight.requires_grad:
                continue
            for handle in _hooks.get(weight, ()):
                handle.remove()
            divide = functools.partial(self.divide, shard)
            _hooks[weight] = weight.register_hook(divide), weight.register_post_accumulate_grad_hook(self.average)
            self.handles += _hooks[weight]

    def detach(self) -> None:
        while self.handles:
            self.handles.pop().remove()

    def start_backward(self, _: object) -> None:
        if not self.handles:  # This is a second backward of one forward.
            self.attach()
        # Queueing it twice puts it behind torch's own reducer.
        _at_end_of_backward(lambda: _at_end_of_backward(self.finish_backward))

    def divide(self, shard: ExpertShard, gradient: Tensor) -> Tensor:
        """Before it accumulates, so that earlier micro-batches are not divided again."""
        return gradient / (self.ep_group.size() / shard.ranks_per_loss) if self.ep_group.size() > 1 else gradient

    def average(self, weight: Any) -> None:
        if self.syncs and self.dp_group.size() > 1:
            gradient = weight.grad.div_(self.dp_group.size())
            self.averages[weight] = dist.all_reduce(gradient, group=self.dp_group, async_op=True)
            _at_end_of_backward(self.finish_averages)

    def finish_averages(self) -> None:
        shards = self.weights() if self.averages and self.dp_group.size() > 2 else {}
        while self.averages:
            weight, average = self.averages.popitem()
            average.wait()
            # A sum of three or more terms may round differently at each place in the buffer. Keep the first copy's.
            if shards and weight.grad is not None:
                _keep_first_copies(weight.grad, shards[weight])

    def finish_backward(self) -> None:
        self.detach()
        if self.syncs and self.ep_group.size() > 1:
            # A rank that holds no expert can only learn of an overflow from a dense gradient.
            is_spread_thin = any(not all(shard.layout.placement.experts) for shard in self.shards)
            watched = self.model.parameters() if is_spread_thin else self.weights()
            gradients = [weight.grad for weight in watched if weight.grad is not None]
            if gradients:
                share_overflows(gradients, self.ep_group)
            for shard in self.shards:
                if shard.is_audited and not shard.audit.has_followed_a_step:
                    shard.audit.note_backward(expert_weights(shard))
