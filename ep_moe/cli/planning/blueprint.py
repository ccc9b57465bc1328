"""A model from its config alone: its counts, and one rank's share of it with fake weights."""

import copy
import functools
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from ep_moe.cli.planning.formats import packed_bytes, take_format
from ep_moe.config import TransportConfig
from ep_moe.formats import FORMATS
from ep_moe.integrations.transformers.interface import expert_modules
from ep_moe.integrations.transformers.loading.classes import build_outline, causal_architecture, read_config
from ep_moe.integrations.transformers.packing import matrix_names
from ep_moe.integrations.transformers.sharding import keep_shares, transports_for
from ep_moe.options import ExpertOptions

_NO_REMOTE_CODE = {"trust_remote_code": False}


class _AbsentRanks(dist.ProcessGroup):
    """It has a rank and a size, which is all that cutting a model takes."""

    group_name: Any = "absent"

    def getBackendName(self) -> str:
        return "absent"


class Blueprint:
    """Raises for a model that `ep-moe run` and `ep-moe train` would refuse by its config."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._config, _ = read_config(name, _NO_REMOTE_CODE, {})
        self.stored_format = take_format(self._config, name)
        self._config.architectures = causal_architecture(name)
        self._whole = self.share(1, torch.bfloat16)
        self.adapter_targets: Any = None  # The first rehearsal of LoRA leaves them here for the others.
        experts = expert_modules(self._whole).values()
        self.expert_counts = [module.layout.num_experts for module in experts]
        self.parameters = sum(weight.numel() for weight in self._whole.parameters())
        self.expert_parameters = sum(weight.numel() for module in experts for weight in module.parameters(False))

    def share(self, ranks: int, dtype: torch.dtype) -> Any:
        """What the first of `ranks` holds, on the meta device. No other rank holds more."""
        config = copy.deepcopy(self._config)
        config.dtype = dtype
        for key in config.sub_configs:
            if getattr(config, key, None) is not None:
                getattr(config, key).dtype = dtype
        model = build_outline(config, _NO_REMOTE_CODE)
        options = ExpertOptions()
        group = _AbsentRanks(0, ranks)  # type: ignore[call-arg, arg-type]
        transports = transports_for(model, group, TransportConfig("all_to_all"), None, options)
        keep_shares(model, transports, options)
        return model

    def least_expert_bytes(self, format_name: str | None) -> int:
        """Of all ranks together, in that format or else in bf16."""
        if format_name is None:
            return self.expert_parameters * torch.bfloat16.itemsize
        return sum(packed_sizes(self._whole, format_name).values())

    @functools.cached_property
    def packable_formats(self) -> list[str]:
        """The formats that can hold these experts, the largest first."""
        sizes = {}
        for name in FORMATS:
            with suppress(ValueError):
                sizes[name] = self.least_expert_bytes(name)
        return sorted(sizes, key=lambda name: -sizes[name])


def packed_sizes(model: nn.Module, format_name: str) -> dict[Tensor, int]:
    """The bytes that each of the experts' matrices would take in that format."""
    sizes = {}
    for module in expert_modules(model).values():
        for name in matrix_names(module):
            weight = getattr(module, name)
            count, rows, columns = (weight.mT if module.is_transposed else weight).shape
            sizes[weight] = count * packed_bytes(format_name, rows, columns)
    return sizes


def fake_weights(model: nn.Module, fake_mode: FakeTensorMode) -> None:
    """Replace the tensors on the meta device by fake ones on the CPU, where autocast works. Tied ones stay tied."""
    fakes: dict[Tensor, Tensor] = {}

    def fake_of(tensor: Tensor) -> Tensor:
        if tensor not in fakes:
            with fake_mode:
                fake = torch.empty(tensor.shape, dtype=tensor.dtype)
            fakes[tensor] = nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
        return fakes[tensor]

    for module in model.modules():
        tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers, vars(module)
        for table in tables:
            for name, value in table.items():
                if isinstance(value, Tensor) and not isinstance(value, FakeTensor):
                    table[name] = fake_of(value)
