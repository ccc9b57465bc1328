"""The scans of linear attention and state-space layers, which loop over the sequence in Python.

Rehearsing every layer's would take minutes. So each runs once for its shapes, and later calls allocate what it did.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from ep_moe.autograd import Gradients
from ep_moe.cli.planning.ledger import Ledger
from ep_moe.integrations.subclassing import overriding

# A scan under another name is still counted rightly, only slowly.
_SCANS = "torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention", "mamba_selective_scan"


class _Form(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "_Form":
        return cls(tensor.shape, tensor.dtype, tensor.requires_grad and torch.is_grad_enabled())


class _Cost(NamedTuple):
    outputs: list[_Form | None]
    is_single: bool  # Whether the scan returns a tensor, and not a tuple.
    kept_bytes: int  # The backward needs these.
    forward_bytes: int  # These two are the temporaries.
    backward_bytes: int


_costs: dict[tuple[Any, ...], _Cost] = {}


@contextmanager
def replaying_scans(model: nn.Module, ledger: Ledger) -> Iterator[None]:
    sources = {sys.modules[type(module).__module__] for module in model.modules()}
    with ExitStack() as stack:
        for source in sources:
            scans = {name: getattr(source, name) for name in _SCANS if hasattr(source, name)}
            replays = {name: functools.partial(_replay, scan, ledger) for name, scan in scans.items()}
            stack.enter_context(overriding(source, **replays))
        yield


def _replay(scan: Callable[..., Any], ledger: Ledger, *args: Any, **kwargs: Any) -> Any:
    arguments, structure = tree_flatten((args, kwargs))
    forms = tuple(_Form.of(value) if isinstance(value, Tensor) else repr(value) for value in arguments)
    key = scan, str(structure), forms, torch.is_autocast_enabled("cpu")
    if key not in _costs:
        # The hooks hide this run from an activation checkpoint around it.
        with _disable_current_modes(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            _costs[key] = _measure(scan, ledger.blank(), (args, kwargs))
    cost = _costs[key]
    outputs = _Replay.apply(cost, *(value for value in arguments if isinstance(value, Tensor)))
    return outputs[0] if cost.is_single else outputs


def _measure(scan: Callable[..., Any], ledger: Ledger, arguments: Any) -> _Cost:
    leaves = tree_map_only(Tensor, lambda given: given.detach().requires_grad_(given.requires_grad), arguments)
    with ledger:
        args, kwargs = tree_map_only(Tensor, Tensor.clone, leaves)  # The ledger counts those that the scan keeps.
        input_bytes = ledger.held_bytes()
        result = scan(*args, **kwargs)
        del args, kwargs
        outputs = [result] if isinstance(result, Tensor) else list(result)
        held_bytes = ledger.held_bytes()
        forward_peak = ledger.footprint().peak
        if outputs[0].requires_grad:
            inputs = [leaf for leaf in tree_leaves(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
            with torch.autocast("cpu", enabled=False):
                torch.autograd.grad(outputs[0].sum(), inputs, allow_unused=True)
    output_bytes = sum(output.nbytes for output in outputs if output is not None)
    return _Cost(
        outputs=[None if output is None else _Form.of(output) for output in outputs],
        is_single=isinstance(result, Tensor),
        kept_bytes=max(held_bytes - output_bytes, 0),
        forward_bytes=max(forward_peak - input_bytes - held_bytes, 0),
        backward_bytes=ledger.footprint().peak - held_bytes,
    )


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cost: _Cost, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        like = inputs[0]
        ctx.save_for_backward(like.new_empty(cost.kept_bytes, dtype=torch.uint8))
        ctx.cost = cost
        ctx.inputs = [_Form.of(tensor) for tensor in inputs]
        outputs = tuple(form and like.new_empty(form.shape, dtype=form.dtype) for form in cost.outputs)
        like.new_empty(cost.forward_bytes, dtype=torch.uint8)
        return outputs

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Gradients:
        (kept,) = ctx.saved_tensors
        kept.new_empty(ctx.cost.backward_bytes)
        inputs = zip(ctx.inputs, ctx.needs_input_grad[1:], strict=True)
        return None, *(kept.new_empty(form.shape, dtype=form.dtype) if needed else None for form, needed in inputs)
