"""Trying foreign code on two experts, to see whether one's result depends on the other.

If it does, its results depend on which experts share a rank, and so on the number of ranks.
"""

import copy
import inspect
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_TRIAL_MATRIX = (8, 256)  # Low-bit optimizers quantize in blocks, which must not straddle the two experts.
_TRIAL_STEPS = 3
_log = logging.getLogger("ep_moe")


def optimizer_mixes_experts(optimizer: Optimizer, weights: Collection[Tensor], takes_closure: bool) -> bool:
    """Steps small copies of `optimizer`. `weights` are its parameters that hold experts."""
    try:
        calm, again, disturbed = (_first_experts(optimizer, weights, takes_closure, scale) for scale in (1, 1, 30))
    except Exception as error:
        _log.warning("ep_moe could not check that %s treats each expert apart: %r", type(optimizer).__name__, error)
        return False
    is_repeatable = torch.equal(calm, again)
    return is_repeatable and not torch.equal(calm, disturbed)


@torch.no_grad()
def parametrization_mixes_experts(steps: nn.Module, tensors: Mapping[str, Tensor]) -> bool:
    """`tensors` are those of `steps` that hold experts. Changes the first expert's, and looks at the others' result."""

    def result(given: Mapping[str, Tensor]) -> Tensor:
        buffers = {name: buffer.clone() for name, buffer in steps.named_buffers()}  # The call may update them.
        with torch.random.fork_rng(devices={tensor.device for tensor in tensors.values() if tensor.is_cuda}):
            return torch.func.functional_call(steps, {**buffers, **given}, ())[1:]

    changed = {name: tensor.clone() for name, tensor in tensors.items()}
    for tensor in changed.values():
        if tensor.is_floating_point():
            tensor[:1].mul_(3).add_(1)
    return not torch.allclose(result({}), result(changed), rtol=0, atol=0, equal_nan=True)


def _first_experts(optimizer: Optimizer, weights: Collection[Tensor], takes_closure: bool, scale: float) -> Tensor:
    """The first expert's values after a few steps, in which `scale` magnifies the second's ever more."""
    generator = torch.Generator().manual_seed(0)

    def draw(like: Tensor, factor: float) -> Tensor:
        shape = (2, *_TRIAL_MATRIX[max(3 - like.dim(), 0) :])
        values = torch.randn(shape, generator=generator, device="cpu")
        values[1] *= factor
        return values.to(like.device, like.dtype)

    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    stand_ins = {parameter: nn.Parameter(draw(parameter, scale), parameter.requires_grad) for parameter in parameters}
    trial = _copy_on(optimizer, stand_ins)
    tried = [stand_in for stand_in in stand_ins.values() if stand_in.requires_grad]
    # Not the step that torch has wrapped, which would run everybody's hooks.
    step: Callable[..., Any] = inspect.unwrap(type(trial).step, stop=lambda step: not hasattr(step, "hooked"))

    with torch.random.fork_rng(devices={weight.device for weight in tried if weight.is_cuda}):
        for number in range(_TRIAL_STEPS):
            targets = [draw(weight, scale**number) for weight in tried]
            closure = _pulling(tried, targets)
            closure()
            step(trial, closure) if takes_closure else step(trial)
    return torch.cat([stand_ins[weight].detach()[0].flatten().float().cpu() for weight in weights]).nan_to_num()


def _pulling(weights: list[nn.Parameter], targets: list[Tensor]) -> Callable[[], Tensor]:
    """An optimizer's closure, whose loss is the squared distance from the targets."""

    def closure() -> Tensor:
        gradients = [weight.detach() - target for weight, target in zip(weights, targets, strict=True)]
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        return torch.stack([gradient.float().square().sum() for gradient in gradients]).sum() / 2

    return closure


def _copy_on(optimizer: Optimizer, stand_ins: Mapping[Tensor, nn.Parameter]) -> Optimizer:
    """An optimizer with the same settings, that holds the stand-ins and shares nothing with the original."""
    trial = object.__new__(type(optimizer))
    state = {stand_ins[p]: _shrunk(values, p, stand_ins[p]) for p, values in optimizer.state.items() if p in stand_ins}
    memo: dict[int, Any] = {id(parameter): stand_in for parameter, stand_in in stand_ins.items()}
    memo[id(optimizer)] = trial
    memo[id(optimizer.state)] = defaultdict(dict, state)
    for name, value in vars(optimizer).items():
        if name != "step":  # A scheduler's wrapper would step the original.
            vars(trial)[name] = OrderedDict() if name.endswith("_hooks") else copy.deepcopy(value, memo)
    for group in trial.param_groups:
        if isinstance(group.get("lr"), (int, float, Tensor)):  # A warm-up starts at zero.
            group["lr"] = group["lr"] * 0 + 0.1
    return trial


def _shrunk(state: dict[str, Any], parameter: Tensor, stand_in: Tensor) -> dict[str, Any]:
    """Some optimizers make their state when they are built. One whose state has other shapes has to start anew."""
    tensors = {field: value for field, value in state.items() if isinstance(value, Tensor) and value.dim()}
    if any(tensor.shape != parameter.shape for tensor in tensors.values()):
        return {}
    scalars = copy.deepcopy({field: value for field, value in state.items() if field not in tensors})
    return scalars | {field: torch.zeros_like(stand_in, dtype=tensor.dtype) for field, tensor in tensors.items()}
