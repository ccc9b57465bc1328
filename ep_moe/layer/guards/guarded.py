"""A module of experts that other tools cannot mistake for a replicated one."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ep_moe.dtensors import is_dtensor
from ep_moe.layer import hosts
from ep_moe.layer.guards.audit import Audit
from ep_moe.layer.guards.shares import ExpertShare, Holding, experts_in, own_part
from ep_moe.layer.ownership import ExpertHolder, expert_tensors, local_tensors


class GuardedExperts(ExpertHolder):
    """Setting `is_audited` to False, on every rank, turns off the checks on other tools."""

    is_audited = True
    marks_shares = True  # This is False under a host that saves each rank's experts itself.

    @functools.cached_property
    def audit(self) -> Audit:
        return Audit()

    @property
    def holding(self) -> Holding:
        layout = self.layout
        assert layout.group is not None
        return Holding(tuple(layout.local_experts), layout.num_experts, layout.group)

    def trust_weights(self) -> None:
        """Call this once the right experts have been written, so that an audit can tell what changes them later."""
        if self.is_split:
            self.audit.trust(local_tensors(self))

    # Every rank's `state_dict` has the same keys and shapes, so its tensors have to say whose experts they are.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        if self.is_split and not kwargs.get("keep_vars"):
            self.mark_shares(state, kwargs.get("prefix", ""), expert_tensors(self))
        return state

    def mark_shares(self, state: dict[str, Any], prefix: str, names: Iterable[str]) -> None:
        """Turn these entries of a `state_dict` into `ExpertShare`s. FSDP2's DTensors say as much already."""
        for key in (prefix + name for name in names):
            if self.marks_shares and type(state.get(key)) is Tensor:
                state[key] = ExpertShare.of(state[key], self.holding)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The metadata serves where the tensors are not marked."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        experts = self._experts_in_state_dict()
        if experts and hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["experts"] = experts

    def _load_from_state_dict(self, state_dict: Any, prefix: str, local_metadata: Any, *args: Any) -> None:
        given = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        mine = self._experts_in_state_dict()
        saved = local_metadata.get("experts")
        if given and mine and saved and mine != saved and all(experts_in(value) is None for value in given.values()):
            raise ValueError(
                f"this state_dict has the experts {saved} in {prefix[:-1]}, but this rank holds {mine}; "
                "use ep_moe.training.save_checkpoint and load_checkpoint"
            )
        if self.layout.group is not None:
            for name in given.keys() & expert_tensors(self).keys():
                state_dict[prefix + name] = self._loaded_part(prefix, name, given[name], saved is not None)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)

    def _loaded_part(self, prefix: str, name: str, given: Any, is_vouched_for: bool) -> Any:
        if not isinstance(given, Tensor) or is_dtensor(given):
            return given
        part = own_part(prefix[:-1], given, self.holding)
        if part is not given or is_vouched_for:
            self.audit.trust({name: part})
        else:  # Nothing says whose experts these are, so the next audit checks that the ranks got different ones.
            self.audit.may_be_set_by_hand = False
        return part

    def _experts_in_state_dict(self) -> list[int] | None:
        """None under a host that puts the ranks' parts together itself."""
        if self.layout.group is None or any(map(hosts.sharding_host, self.parameters())):
            return None
        return self.layout.local_experts
