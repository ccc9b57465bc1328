"""The options that a module of experts runs with: those that the user chose, and those that its family fixes."""

import weakref
from typing import Any

from torch import Tensor, nn

from ep_moe.integrations.host_options import HostOptions
from ep_moe.integrations.transformers.activations import Probe, has_norm, probe_activation
from ep_moe.integrations.transformers.packing import matrix_names, matrix_shape
from ep_moe.layer.shard import ExpertShard
from ep_moe.options import ExpertOptions


def keywords_of(options: ExpertOptions) -> dict[str, Any]:
    """The keywords that choose these options again."""
    return {name: getattr(options, name) for name in HostOptions.__annotations__}


def options_for(module: Any, chosen: ExpertOptions) -> tuple[ExpertOptions, Probe]:
    """`chosen` with the module's activation, layout and norm. They hold for as long as the probe does."""
    up, _ = matrix_names(module)
    probe = probe_activation(module, width=matrix_shape(module, up)[1 if module.is_transposed else 0])
    options = chosen._replace(
        activation=probe.fused or _OwnActivation(module),
        post_expert=_OwnNorm(module) if has_norm(module) and probe.norm is None else None,
        interleaved=not module.is_concatenated,
    )
    if probe.norm is not None:
        options.check(norm=True)
    return options, probe


class _OwnCode:
    """Calls a method of the module that holds the runner.

    A bound method would make a cycle of references, and the weights of a deleted model would then wait for the garbage
    collector. A copy of the module gets one that calls the copy.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(),)


class _OwnActivation(_OwnCode):
    def __call__(self, projected: Tensor) -> Tensor:
        module = self.module()
        return module._apply_gate(projected) if module.has_gate else module.act_fn(projected)


class _OwnNorm(_OwnCode):
    def __call__(self, rows: Tensor, ids: Tensor) -> Tensor:
        module = self.module()
        if isinstance(module, ExpertShard):  # The norm's weights are whole on every rank, so it takes global ids.
            global_ids = module.layout.slots.tables(ids.device).experts
            ids = global_ids[ids] if len(global_ids) else ids
        return module._apply_post_expert_norm(rows, ids)
