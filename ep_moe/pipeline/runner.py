"""The one object that stands for a rank's experts and how they run. Every way into the pipeline goes through it."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ep_moe.distributed.pending import Pending, Ready
from ep_moe.experts.adapters import LoraWeight, Projection
from ep_moe.experts.weights import ExpertWeights, GateUp, Needs
from ep_moe.formats import PackedWeight
from ep_moe.kernels.checks import check_ids
from ep_moe.kernels.types import Norm
from ep_moe.options import ExpertOptions
from ep_moe.pipeline import autograd, operator
from ep_moe.pipeline.checks import check_experts, check_routing
from ep_moe.pipeline.form import Call, Form, decide, for_other_tokens, form_key
from ep_moe.transport.base import Transport
from ep_moe.transport.local import local_transport

Forms = dict[Hashable, Form]

# Runners with the same transport and options share their forms, so building a runner for each call costs little.
_forms_by_transport: weakref.WeakKeyDictionary[Transport, dict[ExpertOptions, Forms]] = weakref.WeakKeyDictionary()
_forms_on_one_device: dict[ExpertOptions, Forms] = {}


class ExpertRunner:
    """Runs experts with these `options` over `transport`, or on one device if that is None.

    Building it checks that they combine. The first call of each form checks its tensors and chooses the kernels, and
    later calls reuse that. `layer` tells apart the layers that share a transport. A runner holds no weights.
    """

    def __init__(self, options: ExpertOptions, transport: Transport | None = None, layer: int = 0) -> None:
        self.options = options
        self.transport = transport
        self.layer = layer
        # The caller's own functions are often made anew for each call, so a table of them would grow without end.
        if torch.compiler.is_compiling() or not options.is_fused:
            self._check_combination()
            self._forms: Forms = {}
            return
        by_options = _forms_on_one_device if transport is None else _forms_by_transport.setdefault(transport, {})
        forms = by_options.get(options)
        if forms is None:
            self._check_combination()
            forms = by_options[options] = {}
        self._forms = forms

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        w13: GateUp,
        w2: Projection,
        b13: Tensor | None = None,
        b2: Tensor | None = None,
        norm: Norm | None = None,
    ) -> Tensor:
        """The weighted sums of the tokens' experts. `fused_experts` documents all the arguments but `norm`."""
        return self.start(x, ids, weights, w13, w2, b13, b2, norm).wait()

    def start(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        w13: GateUp,
        w2: Projection,
        b13: Tensor | None = None,
        b2: Tensor | None = None,
        norm: Norm | None = None,
    ) -> Pending[Tensor]:
        """The same call, which returns while its last rows travel back."""
        if torch.compiler.is_compiling():
            return self._trace(x, ids, weights, w13, w2, b13, b2, norm)
        return autograd.start(self.admit(x, ids, weights, w13, w2, b13, b2, norm), self.layer)

    def admit(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        w13: GateUp,
        w2: Projection,
        b13: Tensor | None,
        b2: Tensor | None,
        norm: Norm | None = None,
    ) -> Call:
        """Check a call and find its form. Bad input on one rank raises on all."""
        try:
            key = form_key(x, ids, weights, w13, w2, b13, b2, norm)
            form = self._forms.get(key)
            dtype = check_experts(self.options, x, w13, w2, b13, b2) if form is None else form.dtype
            is_known = form is not None and form.tokens == ids.shape[0] and form.is_settled
            if not is_known:
                check_routing(x, ids, weights)

            experts = ExpertWeights.of(w13, w2, b13, b2, dtype, norm)
            if x.dtype != dtype:
                x = x.to(dtype)
            transport = self.transport or local_transport(experts.w2.shape[0])
            if form is None:
                form = decide(self.options, transport, x, ids, experts, Needs.of(x, weights, experts))
                self._forms[key] = form
            elif not is_known:
                form = for_other_tokens(form, transport, ids, experts)
                self._forms[key] = form
            if form.checks_ids:
                check_ids(ids, transport.num_experts)
        except Exception as error:
            share_error(self.transport, error, x, w2)
            raise
        return Call(form, transport, x, ids, weights, experts)

    def with_options(self, **changes: Any) -> "ExpertRunner":
        return ExpertRunner(self.options._replace(**changes), self.transport, self.layer)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy decides its forms anew."""
        return ExpertRunner, (self.options, self.transport, self.layer)

    def _check_combination(self) -> None:
        transport = self.transport
        if transport is None:
            self.options.check()
        else:
            self.options.check(fp8_dispatch=transport.fp8, borrow=transport.borrow is True)

    def _trace(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        w13: GateUp,
        w2: Projection,
        b13: Tensor | None,
        b2: Tensor | None,
        norm: Norm | None = None,
    ) -> Pending[Tensor]:
        """Under `torch.compile` the whole call is one custom operator, or else it runs eagerly between two graphs."""
        options = self.options
        transport = self.transport
        try:
            dtype = check_experts(options, x, w13, w2, b13, b2)
            check_routing(x, ids, weights)
        except (TypeError, ValueError):
            torch._dynamo.graph_break(msg="ep_moe got bad input; without fullgraph, the error names the cause")
            return torch.compiler.disable(self._start_between_graphs)(x, ids, weights, w13, w2, b13, b2, norm)
        experts = ExpertWeights.of(w13, w2, b13, b2, dtype, norm)
        needs = Needs.of(x, weights, experts)
        if not options.is_fused:
            torch._dynamo.graph_break(msg="ep_moe runs an activation of the caller's own, or a post_expert, eagerly")
        elif transport is not None and any(needs) and not transport.has_empty_plan:
            torch._dynamo.graph_break(msg="ep_moe runs a transport that has no empty_plan method eagerly")
        elif transport is not None and any(needs) and options.invariant and transport.max_tokens:
            torch._dynamo.graph_break(msg="ep_moe trains with invariant=True and a max_tokens eagerly")
        else:
            return Ready(operator.run(options, transport, x.to(dtype), ids, weights, experts, needs))
        return torch.compiler.disable(self._start_between_graphs)(x, ids, weights, w13, w2, b13, b2, norm)

    def _start_between_graphs(self, *arguments: Any) -> Pending[Tensor]:
        if self.transport is not None:
            self.transport.handshake.order.note_compiled_call()
        return autograd.start(self.admit(*arguments), layer=0)


def share_error(transport: Transport | None, error: Exception, *tensors: object) -> None:
    """Tell the other ranks of an `error` that keeps this one from its call. For bad input, this raises as they do.

    A group may have a backend for each device. The other ranks are taken to be on a GPU if one of the `tensors` is.
    """
    if transport is None:
        return
    devices = []
    for tensor in tensors:
        if isinstance(tensor, LoraWeight):
            tensor = tensor.parts[0]
        if isinstance(tensor, (Tensor, PackedWeight)):
            devices.append(tensor.device)
    gpus = [device for device in devices if device.type == "cuda"]
    transport.handshake.share_error(error, (*gpus, torch.device("cpu"))[0])
