"""Our entries in transformers' registries, where transformers keeps the parameters and decides the sharding."""

import importlib
from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ep_moe.config import TransportConfig
from ep_moe.integrations.host_options import HostOptions, build_runner, checked_options
from ep_moe.integrations.transformers.interface import Factors, check_servable, experts_per_row, runner_arguments
from ep_moe.integrations.transformers.records import experts_record
from ep_moe.integrations.transformers.runners import options_for
from ep_moe.layer.packed import is_packed
from ep_moe.layer.tensor_parallel import TokenSplit
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.runner import ExpertRunner, share_error
from ep_moe.transport.choice import TransportChoice


def register(
    name: str = "ep_moe", transport: TransportChoice = TransportConfig(), **options: Unpack[HostOptions]
) -> None:
    """Offer `name` as an `experts_implementation`, and as an `ep_implementation` that uses `transport`.

    Both run with these `options`: `precision`, `invariant` and `backend`, as in `fused_experts`.
    """
    chosen = checked_options(options, transport)
    ALL_EXPERTS_FUNCTIONS.register(name, Plugin(chosen))
    try:
        parallel = importlib.import_module("transformers.distributed.expert_parallel")
        base = parallel.EPImplementation
        registry = parallel.EPImplementationInterface
    except (ImportError, AttributeError):  # Releases before 5.23 have no such registry.
        return
    # The transport may be a function of the user's, which must not become a method.
    members = {"choice": staticmethod(lambda: transport), "chosen": chosen}
    registry.register(name, type("EpMoeImplementation", (_AcrossRanks, base), members))


def plugin_of(experts: Any) -> "Plugin | None":
    """The `experts_implementation` that a module of experts has now, if it is one of ours."""
    forward = ALL_EXPERTS_FUNCTIONS.get(experts.config._experts_implementation)
    return forward if isinstance(forward, Plugin) else None


class Plugin:
    """An `experts_implementation`. transformers first shows it a module in a forward, which builds the runner."""

    def __init__(self, chosen: ExpertOptions) -> None:
        self.chosen = chosen
        self.key = repr(chosen)  # A model may be switched to another plug-in, and a string is quick to compare.

    def __call__(
        self, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **adapters: Factors
    ) -> Tensor:
        record = experts_record(module)
        runner = record.runner
        if runner is None or record.plugin_key != self.key or not record.probe_holds_for(module):
            runner = self._build_runner(module)
        arguments = runner_arguments(module, record.probe, hidden_states, top_k_index, top_k_weights, None, adapters)
        return runner(*arguments).to(hidden_states.dtype)

    @torch.compiler.disable
    def _build_runner(self, module: Any) -> ExpertRunner:
        record = experts_record(module)
        if not is_packed(module):
            check_servable(module, type(module).__name__)
        options, probe = options_for(module, self.chosen)
        runner = ExpertRunner(options)
        record.probe = probe
        record.runner = runner
        record.plugin_key = self.key
        return runner


class _AcrossRanks:
    """An `ep_implementation`. transformers builds one for each module of experts."""

    choice: Callable[[], TransportChoice]
    chosen: ExpertOptions

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)  # type: ignore[call-arg]
        self.experts = experts
        self.tp_mesh = tp_mesh
        self.shares_tokens = tp_mesh.size() > 1
        check_servable(experts, type(experts).__name__)
        num_experts = experts.num_experts * ep_mesh.size()
        top_k = experts_per_row(experts, self.chosen)
        options, self.probe = options_for(experts, self.chosen)
        host = "transformers' own expert parallelism"
        self.runner = build_runner(host, options, self.choice(), num_experts, top_k, ep_mesh.get_group())
        assert self.runner.transport is not None
        self.transport = self.runner.transport

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not self.probe.holds_for(self.experts):
            self._follow_activation(hidden_states)
        if not self.shares_tokens:
            return self._run(hidden_states, top_k_index, top_k_weights)
        # The ranks of `tp_mesh` hold one batch, so each sends only a part of it.
        batch = DTensor.from_local(hidden_states, self.tp_mesh, [Replicate()])
        split = TokenSplit(batch, self.transport.layout)
        mine = self._run(split.local(batch), split.local(top_k_index), split.local(top_k_weights))
        whole: Any = split.whole(mine)
        return whole.to_local()

    def _run(self, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        arguments = runner_arguments(self.experts, self.probe, hidden, ids, weights, self.transport.num_experts, {})
        return self.runner(*arguments)

    @torch.compiler.disable
    def _follow_activation(self, hidden: Tensor) -> None:
        try:
            options, probe = options_for(self.experts, self.chosen)
            self.runner = ExpertRunner(options, self.transport, self.runner.layer)
            self.probe = probe
        except Exception as error:
            share_error(self.transport, error, hidden)
            raise
