"""Loading a pretrained model straight into its expert-parallel form."""

import contextlib
import copy
import os
import re
import threading
from typing import Any

import torch
import transformers
from torch.distributed import ProcessGroup
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig

from ep_moe.config import TransportConfig
from ep_moe.integrations.transformers.files import Stored, find_files, read_share
from ep_moe.integrations.transformers.interface import expert_modules
from ep_moe.integrations.transformers.packing import FORMATS, install, is_packed, matrix_names, quantize_experts
from ep_moe.integrations.transformers.quantized import SUFFIXES, Experts, stored_format, unpack
from ep_moe.integrations.transformers.sharding import keep_shares, transports_for
from ep_moe.kernels import Backend
from ep_moe.placement.choice import PlacementChoice
from ep_moe.transport.base import Transport
from ep_moe.transport.choice import TransportChoice

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_patching_globals = threading.Lock()  # transformers does so while it loads, and simulated ranks are threads


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    group: ProcessGroup,
    *,
    transport: TransportChoice = TransportConfig(),
    placement: PlacementChoice | None = None,
    quantize: str | None = None,
    backend: Backend = "auto",
    **hf_kwargs: Any,
) -> Any:
    """`parallelize(AutoModelForCausalLM.from_pretrained(...), group)`, without reading other ranks' experts.

    The experts of a block fp8 or MXFP4 checkpoint stay packed, and `quantize`, "fp8" or "mxfp4", packs those of any
    other. Packed experts are frozen.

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
        config, kind = copy.deepcopy(config), stored_format(config, name)
        if hf_kwargs.get("quantization_config") or quantize not in (None, *FORMATS):
            raise NotImplementedError(f"{name} cannot be quantized that way; pass quantize='fp8' or quantize='mxfp4'")
        if kind and quantize and FORMATS[quantize] is not kind:
            raise ValueError(
                f"{name} is quantized already, and would be rounded twice; leave out quantize={quantize!r}"
            )
        vars(config).pop("quantization_config", None)  # or transformers would bring its own kernels
        with torch.device("meta"):
            outline = _build(config, remote_code)
        transports = transports_for(outline, group, transport, placement)
        shares = {prefix: built.local_experts for prefix, built in transports.items()}
        stored = read_share(find_files(name, variant, hub_options), outline, shares, SUFFIXES[kind] if kind else ())
        state, packed = _split(stored, kind, config, hf_kwargs)
        model, info = _born_sharded(type(outline), transports, packed, backend).from_pretrained(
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
        _install_packed(module, module_name, packed)
        if quantize and not is_packed(module):
            quantize_experts(module, FORMATS[quantize])
    if "generation_config" not in hf_kwargs:
        with contextlib.suppress(OSError):  # the file is optional
            model.generation_config = GenerationConfig.from_pretrained(name, **hub_options)
    return (model, info) if wants_info else model


def _split(
    stored: dict[str, Stored], kind: Any, config: Any, hf_kwargs: dict[str, Any]
) -> tuple[dict[str, Any], Experts]:
    """The state for transformers to load, and the experts that stay packed."""
    if kind is None:
        return {place.key if place else key: tensor for key, (tensor, place) in stored.items()}, {}
    asked = hf_kwargs.get("dtype", hf_kwargs.get("torch_dtype", "auto"))
    dtype = (config.dtype or torch.bfloat16) if asked in ("auto", None) else asked
    return unpack(stored, kind, getattr(torch, dtype) if isinstance(dtype, str) else dtype)


def _install_packed(module: Any, prefix: str, packed: Experts) -> None:
    if len({f"{prefix}.{name}" in packed for name in matrix_names(module)}) > 1:
        raise ValueError(f"only one of the two projections of {prefix} is packed")
    for name in matrix_names(module):
        if parts := packed.get(key := f"{prefix}.{name}"):
            placeholder = getattr(module, name)
            _, rows, columns = (placeholder.mT if module.is_transposed else placeholder).shape
            want = [len(module.transport.local_experts), rows // len(parts), columns]
            if any(list(part.shape) != want for part in parts):
                found = " and ".join(str(list(part.shape)) for part in parts)
                raise ValueError(f"the packed weights for {key} make {found} on this rank, not {want}")
            install(module, name, parts)


def _build(config: Any, remote_code: dict[str, bool]) -> Any:
    named = getattr(transformers, (config.architectures or [""])[0], None)
    if named is None or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM.from_config(config, **remote_code)
    return named._from_config(config)


def _born_sharded(model_class: Any, transports: dict[str, Transport], packed: Experts, backend: Backend) -> Any:
    """A stand-in that shards its experts before any weight loads, so that transformers' converters do the rest."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        model_class.__init__(self, *args, **kwargs)
        keep_shares(self, transports, backend)
        for key in packed:  # no room is made for them in the model's dtype
            prefix, _, name = key.rpartition(".")
            setattr(self.get_submodule(prefix), name, torch.nn.Parameter(self.get_parameter(key)[:0]))
        if packed:
            self._keys_to_ignore_on_load_missing = {
                *(self._keys_to_ignore_on_load_missing or ()),
                *(f"{re.escape(key)}$" for key in packed),
            }

    # transformers picks the converters by the class's name and module.
    return type(model_class.__name__, (model_class,), {"__init__": __init__, "__module__": model_class.__module__})
