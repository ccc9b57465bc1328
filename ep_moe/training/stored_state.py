"""The tensors of a model and its optimizer, as a checkpoint holds them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ep_moe.dtensors import is_dtensor
from ep_moe.layer.guards.optimizers import notice
from ep_moe.layer.guards.shares import ExpertShare, Holding
from ep_moe.layer.model import expert_shards
from ep_moe.layer.ownership import expert_tensors
from ep_moe.training import blockwise
from ep_moe.training.state import named_tensors

Stored = dict[str, tuple[torch.Size, torch.dtype]]  # A checkpoint's tensors, by key.


class StoredState:
    """`tensors` has the keys `model.NAME` and `optimizer.NAME.FIELD`. They share the memory of the live ones."""

    def __init__(self, model: nn.Module, trainable_only: bool) -> None:
        live = named_tensors(model)
        self.model = model
        self.tensors: dict[str, Tensor] = {}
        self.skipped: set[str] = set()
        self._names = {tensor: name for name, tensor in live.items()}
        # A DTensor says by itself how it is cut.
        self.holdings: dict[Tensor, Holding] = {
            tensor: shard.holding
            for shard in expert_shards(model).values()
            if shard.layout.group is not None
            for tensor in expert_tensors(shard).values()
            if not is_dtensor(tensor)
        }
        for name, tensor in live.items():
            if trainable_only and isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                self.skipped.add(f"model.{name}")
            else:
                self._add(f"model.{name}", tensor, self.holdings.get(tensor))

    def leave_out_partial_buffers(self, stored: Stored) -> list[str]:
        """An older checkpoint may have only the first rank's part of a buffer of the experts. Returns their names."""
        buffers = [tensor for tensor in self.holdings if not isinstance(tensor, nn.Parameter) and tensor in self._names]
        partial = []
        for buffer in buffers:
            key = f"model.{self._names[buffer]}"
            shape = stored[key][0] if key in stored else None
            if shape and shape[0] < self.holdings[buffer].num_experts and shape[1:] == buffer.shape[1:]:
                del self.tensors[key]
                self.skipped.add(key)
                partial.append(self._names[buffer])
        return partial

    def add_optimizer(self, optimizer: Optimizer) -> dict[str, Any]:
        """Returns the rest of its state, by parameter name and with None for each tensor."""
        fields: dict[str, dict[str, tuple[bool, object]]] = {}
        for parameter, values in optimizer.state.items():
            name = self.name_of(parameter)
            if parameter in self.holdings:
                values = blockwise.with_scales_by_expert(values)
            fields[name] = {}
            for field, value in values.items():
                if isinstance(value, Tensor):
                    key = f"optimizer.{name}.{field}"
                    holding = self._holding_of(parameter, field, value.shape)
                    if holding and (len(value) != len(parameter) or value.dim() > max(parameter.dim(), 2)):
                        raise NotImplementedError(
                            f"{key} mixes a rank's experts, so it cannot be saved; use another optimizer, such as AdamW"
                        )
                    self._add(key, value, holding)
                fields[name][field] = (True, None) if isinstance(value, Tensor) else (False, value)
        groups = [group | {"params": [self.name_of(p) for p in group["params"]]} for group in optimizer.param_groups]
        return {"kind": type(optimizer).__name__, "fields": fields, "groups": groups}

    def expect_optimizer(
        self, optimizer: Optimizer, saved: dict[str, Any], stored: Stored, shapes: dict[str, torch.Size]
    ) -> dict[str, Any]:
        """Allocate the saved state. Returns what `fill_optimizer` takes once that has been read."""
        self.require_kind(optimizer, saved)
        names = [[self.name_of(p) for p in group["params"]] for group in optimizer.param_groups]
        if [set(group) for group in names] != [set(group["params"]) for group in saved["groups"]]:
            raise ValueError("the optimizer's parameter groups are not those that were saved")
        state: dict[str, dict[str, Any]] = {}
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            name = self.name_of(parameter)
            for field, (is_tensor, value) in saved["fields"].get(name, {}).items():
                if is_tensor:
                    value = self._allocate(parameter, field, shapes[f"model.{name}"], stored)
                state.setdefault(name, {})[field] = value
        groups = [group | {"params": mine} for group, mine in zip(saved["groups"], names, strict=True)]
        return {"state": state, "param_groups": groups}

    def finish_weights(self) -> None:
        """Call this once `tensors` have been read."""
        for shard in expert_shards(self.model).values():
            shard.trust_weights()

    def fill_optimizer(self, optimizer: Optimizer, read: dict[str, Any]) -> None:
        for parameter in self.holdings.keys() & self._names.keys():
            blockwise.restore_blocks(read["state"].get(self._names[parameter], {}))
        optimizer.load_state_dict(read)
        notice(optimizer)

    def fit_scheduler(self, saved: Any) -> Any:
        """A scheduler's `state_dict`, for the parameter groups of the optimizer that has just been filled."""
        return saved

    @staticmethod
    def require_kind(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        if saved["kind"] not in (kind.__name__ for kind in type(optimizer).__mro__):
            raise ValueError(f"the optimizer is {type(optimizer).__name__}, but the saved one is {saved['kind']}")

    def _allocate(self, parameter: Tensor, field: str, whole: torch.Size, stored: Stored) -> Tensor:
        key = f"optimizer.{self.name_of(parameter)}.{field}"
        shape, dtype = stored[key]
        holding = self._holding_of(parameter, field, shape)
        if not shape:
            value = torch.empty((), dtype=dtype)
        elif shape == whole:
            value = torch.empty_like(parameter, dtype=dtype)
        elif is_dtensor(parameter):
            raise NotImplementedError(f"{key} is not shaped like its parameter, so how it is sharded is unknown")
        else:
            value = parameter.new_empty((len(parameter), *shape[1:]) if holding else shape, dtype=dtype)
        self._add(key, value, holding)
        return value

    def _holding_of(self, parameter: Tensor, field: str, shape: torch.Size) -> Holding | None:
        """None for state that is equal on all ranks."""
        return self.holdings.get(parameter) if shape and field not in blockwise.TABLES else None

    def _add(self, key: str, tensor: Tensor, holding: Holding | None) -> None:
        self.tensors[key] = tensor.detach() if holding is None else ExpertShare.of(tensor.detach(), holding)

    def name_of(self, parameter: Tensor) -> str:
        if parameter not in self._names:
            raise ValueError("the optimizer holds a parameter that the model lacks; build it after sharding the model")
        return self._names[parameter]
