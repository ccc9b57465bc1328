"""`MoE` between tensor- or sequence-parallel layers: the ranks that share a batch each take a part of its tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ep_moe.layout.expert_layout import ExpertLayout


class TokenSplit:
    """How one call's DTensor is cut. A sequence-parallel input is cut already, and stays so."""

    def __init__(self, x: Any, layout: ExpertLayout) -> None:
        self.mesh = x.device_mesh
        self.shape = x.shape
        if self.mesh.ndim != 1 or x.dim() < 2:
            raise ValueError(f"a DTensor x must be [..., T, H] on a one-dimensional mesh, not {x.shape} on {self.mesh}")
        if not set(self.mesh.mesh.tolist()) <= set(layout.global_ranks):
            raise ValueError("x is a DTensor, so build the layer on a group that includes all ranks of its mesh")
        (given,) = x.placements
        is_cut = type(given) is Shard and given.dim % x.dim() < x.dim() - 1
        self.cut = Shard(given.dim % x.dim() if is_cut else x.dim() - 2)
        self.returned = Replicate() if given.is_partial() else given

    def local(self, tensor: Any) -> Any:
        """This rank's tokens. A plain tensor is taken to be whole, and the same on all."""
        if not isinstance(tensor, Tensor):
            return tensor
        whole = tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, self.mesh, [Replicate()])
        return whole.redistribute(placements=[self.cut]).to_local()

    def whole(self, out: Tensor) -> Tensor:
        stride = torch.empty(self.shape, device="meta").stride()
        cut = DTensor.from_local(out, self.mesh, [self.cut], shape=self.shape, stride=stride)
        return cut.redistribute(placements=[self.returned])

    def averaged(self, logits: Tensor) -> Tensor:
        """The router's gradients are summed over the mesh, but a loss on each rank's `logits` is one term of a mean."""
        logits = logits.view_as(logits)
        if logits.requires_grad:
            logits.register_hook(lambda grad: grad / self.mesh.size())
        return logits

    def replicated(self, module: nn.Module) -> Callable[..., Any]:
        """Each rank runs `module` on its own tokens, so its parameters' gradients are summed over the mesh."""
        if any(isinstance(parameter, DTensor) for parameter in module.parameters()):
            raise NotImplementedError("leave an MoE out of the tensor-parallel plan, and fully_shard it as a whole")
        summed = {
            name: DTensor.from_local(parameter, self.mesh, [Replicate()]).to_local(grad_placements=[Partial()])
            for name, parameter in module.named_parameters()
        }
        return lambda *args: torch.func.functional_call(module, summed, args)
