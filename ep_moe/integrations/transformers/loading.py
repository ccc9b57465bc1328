"""Loading a pretrained model straight into its expert-parallel form."""

import contextlib
import copy
import os
import threading
from typing import Any

import torch
import transformers
from torch.distributed import ProcessGroup
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig

from ep_moe.config import TransportConfig
from ep_moe.integrations.transformers.files import find_files, read_share
from ep_moe.integrations.transformers.interface import expert_modules
from ep_moe.integrations.transformers.sharding import parallelize, servable_experts
from ep_moe.kernels import Backend
from ep_moe.placement import expert_block
from ep_moe.transport.choice import TransportChoice

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_patching_globals = threading.Lock()  # transformers does so while it loads, and simulated ranks are threads


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    group: ProcessGroup,
    *,
    transport: TransportChoice = TransportConfig(),
    backend: Backend = "auto",
    **hf_kwargs: Any,
) -> Any:
    """`parallelize(AutoModelForCausalLM.from_pretrained(...), group)`, without reading other ranks' experts.

    A model with no such class, as a multimodal one may be, loads as the architecture that its config names.
    """
    name = os.fspath(name_or_path)
    hub_options = {option: hf_kwargs.pop(option) for option in _HUB_OPTIONS if option in hf_kwargs}
    remote_code = {"trust_remote_code": hf_kwargs.pop("trust_remote_code", False)}
    variant, wants_info = hf_kwargs.pop("variant", None), hf_kwargs.pop("output_loading_info", False)
    with _patching_globals:
        config = hf_kwargs.pop("config", None) or name
        if not isinstance(config, PreTrainedConfig):
            loading: dict[str, Any] = {
                option: hf_kwargs.pop(option) for option in ("dtype", "torch_dtype") if option in hf_kwargs
            }
            config, hf_kwargs = AutoConfig.from_pretrained(
                config, return_unused_kwargs=True, **remote_code, **hub_options, **hf_kwargs
            )
            hf_kwargs.pop("name_or_path", None)
            hf_kwargs |= loading
        if getattr(config, "quantization_config", None) or hf_kwargs.get("quantization_config"):
            raise NotImplementedError(f"{name} is quantized; only bf16, fp16 and fp32 checkpoints are read")
        with torch.device("meta"):
            outline = _build(copy.deepcopy(config), remote_code)
        servable_experts(outline)
        files = find_files(name, variant, hub_options)
        state = read_share(files, outline, lambda count: expert_block(count, group.rank(), group.size()))
        model, info = _born_sharded(type(outline), group, transport=transport, backend=backend).from_pretrained(
            None, config=outline.config, state_dict=state, output_loading_info=True, **hf_kwargs
        )
    model.__class__ = type(outline)
    model.name_or_path = model.config.name_or_path = name
    for module_name, module in expert_modules(model).items():
        for key, weight in module.named_parameters(module_name, recurse=False):
            if key in info["missing_keys"] and weight.numel():
                raise ValueError(f"{name} has no weights for {key}")
            if weight.untyped_storage().nbytes() > weight.nbytes:  # a view of the whole mapped file
                weight.data = weight.data.clone()
    if "generation_config" not in hf_kwargs:
        with contextlib.suppress(OSError):  # the file is optional
            model.generation_config = GenerationConfig.from_pretrained(name, **hub_options)
    return (model, info) if wants_info else model


def _build(config: Any, remote_code: dict[str, bool]) -> Any:
    named = getattr(transformers, (config.architectures or [""])[0], None)
    if named is None or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM.from_config(config, **remote_code)
    return named._from_config(config)


def _born_sharded(model_class: Any, group: ProcessGroup, **options: Any) -> Any:
    """A stand-in that shards its experts before any weight loads, so that transformers' converters do the rest."""

    def __init__(self: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        model_class.__init__(self, *args, **kwargs)
        parallelize(self, group, **options)

    # transformers picks the converters by the class's name and module.
    return type(model_class.__name__, (model_class,), {"__init__": __init__, "__module__": model_class.__module__})
