"""The LoRA experts that `lora_race.py` times. `fetch_peers.sh lora` installs the peers.

A peer runs as it does in a model: it patches transformers' `Qwen3MoeExperts`, and PEFT wraps that.
"""

import functools
import importlib
import logging
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from peers import SITE
from torch import Tensor, nn

from ep_moe import LoraWeight, Mxfp4Weight, Nvfp4Weight, fused_experts
from ep_moe.formats import Matrices

RANK = 16
SCALE = 2.0
_MATRICES = "gate_up_proj", "down_proj"
_LORA_SITE = SITE / "lora"
_AXOLOTL = "axolotl.integrations.kernels.libs"
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]  # It takes the tokens, the ids and the routing weights.


class Projection(NamedTuple):
    """A frozen base and its adapter, whose factors have PEFT's layout."""

    base: Matrices
    a: nn.Parameter  # [E * r, in]
    b: nn.Parameter  # [out, r * E]

    def factors(self) -> tuple[Tensor, Tensor]:
        """`[E, r, in]` and `[E, out, r]`."""
        return self.a.unflatten(0, (-1, RANK)), self.b.unflatten(1, (RANK, -1)).permute(2, 0, 1)


def ep_moe(projections: Sequence[Projection], top_k: int) -> Layer:
    def layer(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        w13, w2 = (LoraWeight(each.base, *each.factors(), SCALE) for each in projections)
        return fused_experts(x, w13, w2, ids, weights)

    return layer


def unsloth(projections: Sequence[Projection], top_k: int, is_compiled: bool) -> Layer:
    _add_bare_packages("unsloth_zoo.temporary_patches", DEVICE_TYPE=projections[0].a.device.type)
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts
    from unsloth_zoo.mxfp4_dequant import Mxfp4ExpertParam
    from unsloth_zoo.packed_experts import Nvfp4ExpertParam
    from unsloth_zoo.temporary_patches import common, moe_utils, mxfp4, qwen3_moe

    qwen3_moe.patch_qwen3_moe()
    mxfp4.patch_peft_param_wrapper_mxfp4()
    if torch.cuda.is_available() and moe_utils.select_moe_backend() != "grouped_mm":
        raise RuntimeError("Unsloth has fallen back from its fastest backend, so the race would be unfair")
    if is_compiled:  # Its compiler does this to every model that it loads.
        from unsloth_zoo.patching_utils import patch_torch_compile

        patch_torch_compile(debug=False, O3=False, ignore_errors=True)
        Qwen3MoeExperts.forward = common.torch_compile(fullgraph=False, dynamic=True)(Qwen3MoeExperts.forward)

    def parameter(base: Matrices) -> Tensor:
        if isinstance(base, Mxfp4Weight):
            return Mxfp4ExpertParam(base.blocks, False, base.scales, False)
        if isinstance(base, Nvfp4Weight):
            global_scale = base.global_scale[:, None]
            return Nvfp4ExpertParam(base.codes, False, base.scales, global_scale, packed_global_mode="multiply")
        return nn.Parameter(base, requires_grad=False)

    return _under_peft(projections, top_k, parameter, implementation=None)


def axolotl(projections: Sequence[Projection], top_k: int, kernels: str) -> Layer:
    """Its "scattermoe" kernels tune themselves for several minutes."""
    _add_bare_packages(_AXOLOTL)
    sys.modules["axolotl.utils.logging"] = types.SimpleNamespace(get_logger=_quiet_logger)
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    if kernels == "sonicmoe":
        importlib.import_module(f"{_AXOLOTL}.sonicmoe.experts").register_sonicmoe_experts()
    else:
        importlib.import_module(f"{_AXOLOTL}.scattermoe_lora.experts").register_scattermoe_experts()
    if kernels == "marlin":
        runtime = importlib.import_module(f"{_AXOLOTL}.scattermoe_lora.runtime")
        runtime.configure_scattermoe_runtime(dict(dsv4_fp4_grouped_mode="nvfp4"))

    def parameter(base: Matrices) -> Tensor:
        weight = base
        if isinstance(base, Mxfp4Weight):
            scales = base.scales.view(torch.float8_e8m0fnu)
            layout = torch.float4_e2m1fn_x2, 32, torch.bfloat16, None, None, False
            weight = MXTensor(base.blocks.flatten(2), scales, *layout)
        elif isinstance(base, Nvfp4Weight):
            tensors = base.codes.clone(), base.scales.clone()  # Marlin frees what it has repacked.
            weight = NVFP4Tensor(*tensors, 16, torch.bfloat16, per_tensor_scale=base.global_scale[:, None, None])
        return nn.Parameter(weight, requires_grad=False)

    return _under_peft(projections, top_k, parameter, "sonicmoe" if kernels == "sonicmoe" else "scattermoe")


def _quiet_logger(name: str) -> logging.Logger:
    logger: Any = logging.getLogger(name)
    logger.warning_once = logger.info_once = logger.debug
    return logger


def _add_bare_packages(deepest: str, **attributes: object) -> None:
    """A peer's `__init__` files import a whole trainer, which its kernels do not need."""
    sys.path.insert(0, str(_LORA_SITE))
    words = deepest.split(".")
    for depth in range(1, len(words) + 1):
        package = types.ModuleType(".".join(words[:depth]))
        vars(package).update(attributes, __path__=[str(_LORA_SITE.joinpath(*words[:depth]))])
        sys.modules[package.__name__] = package


def _under_peft(
    projections: Sequence[Projection], top_k: int, parameter: Callable[[Matrices], Tensor], implementation: str | None
) -> Layer:
    from peft import LoraConfig, inject_adapter_in_model
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    experts, hidden, intermediate = projections[1].base.shape
    config = Qwen3MoeConfig(
        hidden_size=hidden, moe_intermediate_size=intermediate, num_experts=experts, num_experts_per_tok=top_k
    )
    if implementation is not None:
        config._experts_implementation = implementation
    with torch.device("meta"):
        block = nn.ModuleDict(dict(experts=Qwen3MoeExperts(config)))
    by_name = dict(zip(_MATRICES, projections, strict=True))
    for name, projection in by_name.items():
        setattr(block.experts, name, parameter(projection.base))
    lora = LoraConfig(r=RANK, lora_alpha=RANK * SCALE, target_modules=[], target_parameters=list(_MATRICES))
    inject_adapter_in_model(lora, block)
    for wrapper in block.modules():
        if hasattr(wrapper, "parameter_name"):
            wrapper.lora_A["default"].weight = by_name[wrapper.parameter_name].a
            wrapper.lora_B["default"].weight = by_name[wrapper.parameter_name].b
    return block.train().experts


class Contender(NamedTuple):
    build: Callable[[Sequence[Projection], int], Layer]
    bases: tuple[str, ...]


CONTENDERS = {
    "ep_moe": Contender(ep_moe, ("bf16", "mxfp4", "nvfp4", "int4")),
    "unsloth": Contender(functools.partial(unsloth, is_compiled=False), ("bf16", "mxfp4", "nvfp4")),
    "unsloth-compiled": Contender(functools.partial(unsloth, is_compiled=True), ("bf16", "mxfp4", "nvfp4")),
    "axolotl-sonicmoe": Contender(functools.partial(axolotl, kernels="sonicmoe"), ("nvfp4",)),
    "axolotl-marlin": Contender(functools.partial(axolotl, kernels="marlin"), ("nvfp4",)),
    "axolotl-scattermoe": Contender(functools.partial(axolotl, kernels="scattermoe"), ("bf16", "mxfp4")),
}
