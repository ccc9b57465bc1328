"""Muon for a whole model, with each expert's matrix orthogonalized by itself."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw as adamw_step

from ep_moe.dtensors import is_dtensor
from ep_moe.layer.model import require_expert_shards, require_module
from ep_moe.layer.ownership import adapter_weights, expert_weights

Group = dict[str, Any]


class Muon(Optimizer):
    """torch's Muon for the model's hidden matrices, and AdamW for its other parameters.

    Muon's steps are scaled to the size of AdamW's, so one learning rate serves both. The two kinds of parameter are in
    separate groups, whose `orthogonalize` says which kind they hold. Under FSDP2, a step is a collective.

    Args:
        model: Its trainable parameters are optimized. Shard it first.
        lr: The learning rate.
        weight_decay: Decoupled from the gradient, as in AdamW.
        momentum: Muon's, of Nesterov's kind.
        ns_steps: The Newton-Schulz iterations that orthogonalize a matrix.
        betas: AdamW's.
        eps: AdamW's.
        adamw: Further modules that AdamW should train, such as the output layer of a model of your own.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        ns_steps: int = 5,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        adamw: Iterable[nn.Module] = (),
    ) -> None:
        require_module(model)
        defaults = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, ns_steps=ns_steps, betas=betas, eps=eps)
        _require_ranges(defaults)
        hidden = _hidden_matrices(model) - {weight for module in adamw for weight in module.parameters()}
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in trained if weight in hidden], "orthogonalize": True},
            {"params": [weight for weight in trained if weight not in hidden], "orthogonalize": False},
        ]
        super().__init__([group for group in groups if group["params"]], defaults | {"orthogonalize": False})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            update = _step_with_muon if group["orthogonalize"] else _step_with_adamw
            for weight in group["params"]:
                if weight.grad is not None:
                    update(weight, weight.grad, self.state[weight], group)
        return loss


def _require_ranges(settings: Group) -> None:
    for name in ("lr", "weight_decay", "eps"):
        if not settings[name] >= 0:
            raise ValueError(f"{name} must be at least 0, not {settings[name]}")
    if not all(0 <= decay < 1 for decay in (settings["momentum"], *settings["betas"])):
        raise ValueError("momentum and betas must be at least 0, and less than 1")
    if not 0 < settings["ns_steps"] < 100:
        raise ValueError(f"ns_steps must be from 1 to 99, not {settings['ns_steps']}")


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The parameters that are a matrix between hidden features, or one such matrix for each expert."""
    experts: set[Tensor] = set()
    for name, shard in require_expert_shards(model).items():
        if any(weight.dim() == 2 for weight in adapter_weights(shard).values()):
            raise NotImplementedError(f"the adapter of {name} has all experts in one matrix; parallelize with a group")
        experts.update(expert_weights(shard).values())
    # The experts' biases have two dimensions too, and a convolution has three.
    matrices = {weight for weight in model.parameters() if weight.dim() == (3 if weight in experts else 2)}
    vectors = {weight for weight in matrices if min(weight.shape[-2:]) == 1}
    return matrices - vectors - {weight for module in _inputs_and_outputs(model) for weight in module.parameters()}


def _inputs_and_outputs(model: nn.Module) -> Iterable[nn.Module]:
    """The embeddings, and the heads of a transformers model."""
    for module in model.modules():
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
            yield module
        if hasattr(type(module), "get_output_embeddings"):
            # A head is a direct child of the model. PEFT may have wrapped it, and it then only passes for a linear.
            yield from (child for child in module.children() if hasattr(child, "out_features"))
            yield from filter(None, [module.get_output_embeddings()])  # type: ignore[operator]


def _step_with_adamw(weight: Tensor, gradient: Tensor, state: dict[str, Tensor], group: Group) -> None:
    if not state:
        state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        state["exp_avg"] = torch.zeros_like(weight)
        state["exp_avg_sq"] = torch.zeros_like(weight)
    adamw_step(
        [weight],
        [gradient],
        [state["exp_avg"]],
        [state["exp_avg_sq"]],
        [],
        [state["step"]],
        foreach=False,
        amsgrad=False,
        maximize=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
    )


def _step_with_muon(weight: Tensor, gradient: Tensor, state: dict[str, Tensor], group: Group) -> None:
    """The momentum stays here, because it works value by value and so needs no whole matrix."""
    if weight.dim() < 2:
        raise NotImplementedError(
            "Muon needs matrices, but the host has flattened them to shard the optimizer; use AdamW there"
        )
    if not state:
        state["momentum_buffer"] = torch.zeros_like(weight)
    average = state["momentum_buffer"]
    average.lerp_(gradient, 1 - group["momentum"])
    update = gradient.lerp(average, group["momentum"])
    find_descent = _sharded_descent if is_dtensor(update) else _descent
    weight.mul_(1 - group["lr"] * group["weight_decay"])
    weight.add_(find_descent(update, group["ns_steps"]), alpha=group["lr"])


def _descent(update: Tensor, ns_steps: int) -> Tensor:
    """The step that torch's Muon takes for each matrix of `update`, at a learning rate of 1.

    It takes the matrices one by one, so an expert's bits do not depend on how many others share its rank.
    """
    descent = torch.zeros_like(update, memory_format=torch.contiguous_format)
    if not descent.numel():
        return descent
    shape = -1, *update.shape[-2:]
    matrices = descent.view(shape).unbind()
    for matrix, gradient in zip(matrices, update.reshape(shape), strict=True):
        matrix.grad = gradient
    stock = torch.optim.Muon(
        matrices, lr=1, weight_decay=0, momentum=0, ns_steps=ns_steps, adjust_lr_fn="match_rms_adamw"
    )
    # Without torch's wrapper, which would run everybody's step hooks again for each parameter.
    inspect.unwrap(torch.optim.Muon.step)(stock)
    return descent


def _sharded_descent(update: Any, ns_steps: int) -> Tensor:
    """Gathers the matrices that FSDP2 has cut through. Whole experts stay where they are."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = update.device_mesh
    placements = [
        placement if update.dim() == 3 and getattr(placement, "dim", None) == 0 else Replicate()
        for placement in update.placements
    ]
    descent = _descent(update.redistribute(mesh, placements).to_local(), ns_steps)
    spread = DTensor.from_local(descent, mesh, placements, shape=update.shape, stride=update.stride())
    return spread.redistribute(mesh, update.placements)
