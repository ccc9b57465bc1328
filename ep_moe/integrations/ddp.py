"""DDP for a model whose experts are spread over ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ep_moe.layer.ownership import expert_weights
from ep_moe.layer.shard import ExpertShard, expert_parameters
from ep_moe.routing.router import Router
from ep_moe.training.ranks import Ranks
from ep_moe.training.reduction import divide_gradients, for_each_trained_weight, shards_on_mesh
from ep_moe.transport.base import Transport

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """torch's class, with its options. `mesh` lays out all its ranks as (data-parallel, the experts' group).

    Every gradient, an expert's too, is that of the mean of the ranks' losses.
    """

    _knows_experts = True

    def __init__(self, module: nn.Module, mesh: DeviceMesh, **ddp_options: Any) -> None:
        shards = shards_on_mesh(module, mesh)
        experts = [weight for shard in shards for weight in expert_weights(shard).values()]
        counters = [c for part in module.modules() if isinstance(part, Router) for c in part.counters()]
        own = {*experts, *counters}
        ignored = [name for name, tensor in (*module.named_parameters(), *module.named_buffers()) if tensor in own]
        ignored += getattr(module, "_ddp_params_and_buffers_to_ignore", [])
        self._set_params_and_buffers_to_ignore_for_model(module, ignored)
        super().__init__(module, **ddp_options)
        if self.process_group.size() != mesh.size():
            raise ValueError(f"the mesh has {mesh.size()} ranks, but DDP's group has {self.process_group.size()}")

        self._dp_group, self._reducing = mesh.get_group(0), True
        self._reductions: list[Any] = []
        for shard in shards:
            divide_gradients(shard, mesh.size(1))
        self._replicated: dict[Tensor, Transport] = {
            w: transport for w, transport in expert_parameters(module).items() if transport.slots.has_replicas
        }
        if mesh.size(0) > 1:
            _require_equal_placements(shards, self._dp_group)
            for weight in experts if ddp_options.get("init_sync", True) else ():
                dist.broadcast(weight.detach(), group=self._dp_group, group_src=0)
            for shard in shards:
                for_each_trained_weight(shard, lambda w: w.register_post_accumulate_grad_hook(self._start_average))

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():  # as for the dense weights, the forward decides whether `no_sync` applies
            self._reducing = self.require_backward_grad_sync
        return super().forward(*inputs, **kwargs)

    def _start_average(self, weight: Any) -> None:
        if self._reducing:
            gradient: Tensor = weight.grad.div_(self._dp_group.size())
            self._reductions.append((weight, dist.all_reduce(gradient, group=self._dp_group, async_op=True)))
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_averages)

    def _finish_averages(self) -> None:
        while self._reductions:
            weight, reduction = self._reductions.pop()
            reduction.wait()
            # A sum of three or more terms may round differently at each place in the buffer. Keep the first copy's.
            if self._dp_group.size() > 2 and (transport := self._replicated.get(weight)):
                is_first = transport.slots.tables(weight.device).is_first_copy
                transport.sum_replicas(weight.grad.mul_(is_first.view(-1, *[1] * (weight.dim() - 1))))


def _require_equal_placements(shards: list[ExpertShard], group: dist.ProcessGroup) -> None:
    layouts = Ranks(group).on_each(lambda: [shard.transport and shard.transport.placement for shard in shards])
    if any(layout != layouts[0] for layout in layouts):
        raise ValueError("the data-parallel copies of a layer must have the same placement")
