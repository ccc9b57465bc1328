"""From time to time, the ranks of a layer compare samples, to see whether a tool has mixed their experts."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ep_moe.distributed.collective import gather_objects
from ep_moe.layer.guards import evidence
from ep_moe.layer.guards.evidence import GradientEvidence, WeightEvidence, on_host, sample
from ep_moe.layer.guards.probes import parametrization_mixes_experts
from ep_moe.layer.ownership import ExpertHolder, expert_weights, local_tensors

Value = TypeVar("Value")
_LONGEST_INTERVAL = 128
_FIRST_AUDITED_CALLS = 3  # The third is the first that can follow a whole optimizer step.
CLIPPING_REMEDY = "clip with ep_moe.training.clip_grad_norm_, since torch's function sees only one rank's experts"


def is_due(call: int, first_calls: int) -> bool:
    """An audit syncs with the host. So it follows each of the `first_calls`, and then comes ever more rarely."""
    return call <= first_calls or call in (16, 32, 64) or call % _LONGEST_INTERVAL == 0


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class _Report(NamedTuple):
    """What one rank tells the others, by the tensors' names."""

    weights: dict[str, WeightEvidence]
    gradients: dict[str, GradientEvidence]
    mixing_parametrizations: list[str]
    may_be_set_by_hand: bool


class Audit:
    """What one rank keeps between the audits of a layer. Only `run` is a collective."""

    def __init__(self) -> None:
        self.calls = 0
        self.next_due = 1
        # Until the first audit, the user may have written any weights.
        self.may_be_set_by_hand = True
        self._trusted: dict[str, Tensor] = {}
        self._probed: set[tuple[str, ...]] = set()
        self._after_backward: dict[str, Tensor] = {}
        self._steps: dict[str, tuple[int, Tensor, Tensor, float]] = {}
        self._hooks: dict[str, RemovableHandle] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model has no gradients, and none of our hooks."""
        return vars(self) | {"_after_backward": {}, "_steps": {}, "_hooks": {}}

    def trust(self, tensors: Mapping[str, Tensor]) -> None:
        """Take these values to be right."""
        self._trusted |= {name: sample(tensor) for name, tensor in tensors.items() if not tensor.is_meta}

    # One optimizer step between two audits is followed, from its backward on.

    @property
    def has_followed_a_step(self) -> bool:
        return bool(self._steps)

    def watch_backward(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            if weight.requires_grad and name not in self._steps and name not in self._hooks:
                note = functools.partial(self._note_gradient, name)
                self._hooks[name] = weight.register_post_accumulate_grad_hook(note)

    def note_backward(self, weights: Mapping[str, Tensor]) -> None:
        """For a host, once it has reduced the gradients."""
        for name, weight in weights.items():
            if weight.grad is not None:
                self._note_gradient(name, weight)

    def note_step(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            if name in self._hooks:
                self._hooks.pop(name).remove()
            before = self._after_backward.pop(name, None)
            if before is not None and weight.grad is not None:
                self._steps[name] = self.calls, before, sample(weight.grad), torch.finfo(weight.grad.dtype).eps

    def _note_gradient(self, name: str, weight: Any) -> None:
        self._after_backward[name] = sample(weight.grad)

    # The audit

    def run_when_due(self, shard: ExpertHolder, device: torch.device) -> None:
        """For the layer's call whose number is `next_due`."""
        later_calls = itertools.count(self.calls + 1)
        self.next_due = next(call for call in later_calls if is_due(call, _FIRST_AUDITED_CALLS))
        if not is_capturing(device):
            self.run(shard, device)

    def run(self, shard: ExpertHolder, device: torch.device, only_weights: bool = False) -> None:
        """Raise on every rank of the shard's group if something has mixed the experts."""
        tensors = local_tensors(shard)
        reports = gather_objects(self._report(shard, tensors), shard.layout.group, device)
        _judge_weights(reports)
        if not only_weights:
            self._steps.clear()
            _refuse_shared_parameters_with_replicas(shard)
            _judge_parametrizations(reports)
            _judge_gradients(reports)
        self.trust(tensors)
        self.may_be_set_by_hand = False

    def _report(self, shard: ExpertHolder, tensors: Mapping[str, Tensor]) -> _Report:
        weights = {
            name: evidence.weight_evidence(tensor, self._trusted[name])
            for name, tensor in tensors.items()
            if name in self._trusted
        }
        gradients = {
            name: GradientEvidence(call, on_host(before), on_host(after), epsilon)
            for name, (call, before, after, epsilon) in self._steps.items()
        }
        return _Report(weights, gradients, self._mixing_parametrizations(shard, tensors), self.may_be_set_by_hand)

    def _mixing_parametrizations(self, shard: ExpertHolder, tensors: Mapping[str, Tensor]) -> list[str]:
        """Each one is tried until it has passed once."""
        mixing = []
        for name, steps in getattr(shard, "parametrizations", {}).items():
            prefix = f"parametrizations.{name}."
            own = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
            form = (name, *(type(step).__name__ for step in steps))
            if form in self._probed or not any(key.startswith("original") for key in own):
                continue
            if parametrization_mixes_experts(steps, own):
                mixing.append(name)
            else:
                self._probed.add(form)
        return mixing


def _on_all_ranks(found: Iterable[Mapping[str, Value]]) -> dict[str, list[Value]]:
    first, *others = found
    names = [name for name in first if all(name in theirs for theirs in others)]
    return {name: [first[name], *(theirs[name] for theirs in others)] for name in names}


def _judge_weights(reports: list[_Report]) -> None:
    was_set_by_hand = all(report.may_be_set_by_hand for report in reports)
    for name, ranks in _on_all_ranks(report.weights for report in reports).items():
        pair = evidence.ranks_made_equal(ranks, was_set_by_hand)
        if pair:
            raise RuntimeError(
                f"ranks {pair[0]} and {pair[1]} hold different experts, but their {name} has been made equal. "
                "Something took it for a replicated weight: a broadcast or an average of all parameters, "
                "one rank's file loaded on all, or an initialization from one seed. Keep the experts from that tool, "
                "load them with ep_moe.training.load_checkpoint, or draw them with ep_moe.training.initialize"
            )


def _refuse_shared_parameters_with_replicas(shard: ExpertHolder) -> None:
    """Each replica gets its expert's whole gradient, so what all experts' weights share would get it several times."""
    if not shard.layout.has_replicas:
        return
    experts = expert_weights(shard)
    for name, parameter in shard.named_parameters():
        if name.startswith("parametrizations.") and parameter.requires_grad and name not in experts:
            raise NotImplementedError(f"all experts share {name}, which cannot train with replicas; use no spare slots")


def _judge_parametrizations(reports: list[_Report]) -> None:
    names = [name for report in reports for name in report.mixing_parametrizations]
    if names:
        raise NotImplementedError(
            f"the parametrization of {names[0]} mixes a rank's experts, so the model would depend on the number of "
            "ranks; make it treat each expert apart, and name the tensors that all share in the module's dense_parts"
        )


def _judge_gradients(reports: list[_Report]) -> None:
    for name, ranks in _on_all_ranks(report.gradients for report in reports).items():
        if any(rank.call != ranks[0].call for rank in ranks):
            continue
        if evidence.gradients_made_equal(ranks):
            raise RuntimeError(
                f"the gradient of the experts' {name} was reduced over ranks that hold different experts; "
                "leave the reduction to ep_moe.integrations.ddp.DistributedDataParallel"
            )
        factors = evidence.unequal_factors(ranks)
        if factors:
            raise RuntimeError(
                f"the gradient of the experts' {name} was multiplied by {factors[0]:.4g} on one rank and by "
                f"{factors[1]:.4g} on another; {CLIPPING_REMEDY}"
            )
