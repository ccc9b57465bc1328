"""An engine at ZeRO 1 or 2, as our checkpoints hold a model and its optimizer: weight by weight, for any ranks.

ZeRO flattens each parameter group, and a rank keeps the fp32 weights and the optimizer's state of one run of it. So a
rank has one `Fragment` of each weight, often an empty one.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from ep_moe.integrations.deepspeed.optimizers import regrouped
from ep_moe.training.fragments import Fragment
from ep_moe.training.stored_state import Stored, StoredState

_OWN_SETTINGS = "params", "param_names", "name", "moe"  # These say how a group is cut, and so are not restored.


class _Partition(NamedTuple):
    """This rank's part of one parameter group."""

    group: dict[str, Any]
    flat: Tensor
    weights: list[Tensor]


class ZeroState(StoredState):
    """The weights that it stores are the fp32 ones. Its methods take the engine's optimizer."""

    def __init__(self, engine: Any, trainable_only: bool) -> None:
        if not isinstance(engine.optimizer, DeepSpeedZeroOptimizer):
            raise NotImplementedError(
                f"the state of DeepSpeed's {type(engine.optimizer).__name__} cannot be saved; "
                "leave grad_accum_dtype out of the config, or use ZeRO 2"
            )
        super().__init__(engine.module, trainable_only)
        self._zero = engine.optimizer
        self._origins: list[int] = []  # For each group, the saved one whose settings it has taken.
        self._saved_group_count = 0
        for _, flat, weights in self._partitions():
            for weight in weights:
                self.tensors[f"model.{self.name_of(weight)}"] = self._fragment(weight, flat)

    def add_optimizer(self, optimizer: Any) -> dict[str, Any]:
        fields = {}
        groups = []
        for group, flat, weights in self._partitions():
            state = optimizer.optimizer.state.get(flat, {})
            for weight in weights:
                self._add_fields(weight, flat, state)
                fields[self.name_of(weight)] = {
                    field: (True, None) if isinstance(value, Tensor) else (False, value)
                    for field, value in state.items()
                }
            names = list(map(self.name_of, weights))
            groups.append(group | {"params": names, "loss_scale": float(optimizer.loss_scale)})
        return {"kind": type(optimizer.optimizer).__name__, "fields": fields, "groups": groups}

    def expect_optimizer(
        self, optimizer: Any, saved: dict[str, Any], stored: Stored, shapes: dict[str, torch.Size]
    ) -> dict[str, Any]:
        """The experts' groups are cut by size, so at another number of ranks they are not those that were saved."""
        self.require_kind(optimizer.optimizer, saved)
        origin_of = {name: number for number, group in enumerate(saved["groups"]) for name in group["params"]}
        if not origin_of.keys() >= {self.name_of(weight) for *_, weights in self._partitions() for weight in weights}:
            raise ValueError("the optimizer's parameter groups are not those that were saved")
        self._saved_group_count = len(saved["groups"])
        states = []
        for _, flat, weights in self._partitions():
            first = self.name_of(weights[0])
            state = {}
            for field, (is_tensor, value) in saved["fields"].get(first, {}).items():
                if is_tensor:
                    shape, dtype = stored[f"optimizer.{first}.{field}"]
                    value = torch.zeros_like(flat, dtype=dtype) if shape else torch.zeros((), dtype=dtype)
                state[field] = value
            for weight in weights:
                self._add_fields(weight, flat, state)
            states.append(state)
            self._origins.append(origin_of[first])
        return {"states": states, "groups": [saved["groups"][origin] for origin in self._origins]}

    def finish_weights(self) -> None:
        super().finish_weights()
        self._zero.update_lp_params()

    def fill_optimizer(self, optimizer: Any, read: dict[str, Any]) -> None:
        groups = []
        for number, (partition, saved) in enumerate(zip(self._partitions(), read["groups"], strict=True)):
            settings = {key: value for key, value in saved.items() if key not in _OWN_SETTINGS}
            loss_scale = settings.pop("loss_scale", optimizer.loss_scale)
            groups.append(partition.group | settings | {"params": [number]})
        optimizer.optimizer.load_state_dict({"state": dict(enumerate(read["states"])), "param_groups": groups})
        optimizer._hp_optimizer_states_linked = False  # The next step links each weight to the new state.
        if optimizer.dynamic_loss_scale:
            optimizer.loss_scale = loss_scale

    def fit_scheduler(self, saved: Any) -> Any:
        return regrouped(saved, self._saved_group_count, self._origins)

    def _partitions(self) -> Iterator[_Partition]:
        zero = self._zero
        return map(_Partition, zero.optimizer.param_groups, zero.single_partition_of_fp32_groups, zero.bit16_groups)

    def _add_fields(self, weight: Tensor, flat: Tensor, state: dict[str, Any]) -> None:
        for field, value in state.items():
            key = f"optimizer.{self.name_of(weight)}.{field}"
            if not isinstance(value, Tensor):
                continue
            if value.dim() and value.shape != flat.shape:
                raise NotImplementedError(f"under ZeRO, {key} mixes several weights, so it cannot be saved; use AdamW")
            self.tensors[key] = self._fragment(weight, value) if value.dim() else value

    def _fragment(self, weight: Any, flat: Tensor) -> Fragment:
        """The values of `flat`, which is laid out like this rank's partition, that belong to `weight`."""
        holding = self.holdings.get(weight)
        whole_shape = weight.shape if holding is None else torch.Size((holding.num_experts, *weight.shape[1:]))
        start = 0 if holding is None else holding.experts[0] * weight.shape[1:].numel()
        mapping = weight._hp_mapping
        if mapping is None:
            return Fragment.of(flat[:0], whole_shape, 0)
        place = mapping.hp_fragment_address
        return Fragment.of(
            flat.narrow(0, place.start, place.numel), whole_shape, start + mapping.lp_fragment_address.start
        )
