"""Loading a pretrained model straight into its expert-parallel form."""

import contextlib
import copy
import dataclasses
import functools
import os
import re
import threading
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from transformers import GenerationConfig, modeling_utils
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils.hub import extract_commit_hash

from ep_moe.config import TransportConfig
from ep_moe.experts.choice import needs_decoding
from ep_moe.formats import FORMATS
from ep_moe.integrations.host_options import HostOptions, checked_options
from ep_moe.integrations.private import transformers as private_names
from ep_moe.integrations.quantization.settings import take_quantization
from ep_moe.integrations.subclassing import overriding
from ep_moe.integrations.transformers.exporting.origin import Layout, Origin, whereabouts
from ep_moe.integrations.transformers.interface import expert_modules
from ep_moe.integrations.transformers.loading.adapters import find_adapter
from ep_moe.integrations.transformers.loading.classes import (
    build_outline,
    callable_class,
    head_parameters,
    published_architectures,
    read_config,
)
from ep_moe.integrations.transformers.loading.describing import layout_of, packed_source, unused_tensors
from ep_moe.integrations.transformers.loading.experts import Packed, read_packed
from ep_moe.integrations.transformers.loading.files import (
    Checkpoint,
    Locator,
    check_experts,
    find_files,
    read_checkpoint,
    take_state,
)
from ep_moe.integrations.transformers.loading.world import all_ranks
from ep_moe.integrations.transformers.packing import install_stored, quantize_experts, unpack_experts
from ep_moe.integrations.transformers.records import model_record
from ep_moe.integrations.transformers.sharding import guard, keep_shares, transports_for
from ep_moe.kernels import Backend
from ep_moe.layer.ownership import expert_weights
from ep_moe.layer.packed import is_packed
from ep_moe.layout.choice import PlacementChoice
from ep_moe.options import ExpertOptions
from ep_moe.transport.base import Transport
from ep_moe.transport.choice import TransportChoice

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# transformers patches globals while it builds a model, and simulated ranks are threads. No collective may run under
# this lock, since the other ranks would be waiting for it.
_patching_globals = threading.Lock()


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    group: ProcessGroup | None = None,
    *,
    transport: TransportChoice = TransportConfig(),
    placement: PlacementChoice | None = None,
    quantize: str | None = None,
    backend: Backend = "auto",
    model_class: type | None = None,
    is_trainable: bool = False,
    **hf_kwargs: Any,
) -> Any:
    """`parallelize(model_class.from_pretrained(...), group)`, without reading other ranks' experts.

    `model_class` may be an Auto class. By default it is the one that the config's `architectures` names, or else
    `AutoModelForCausalLM`. A PEFT adapter's folder gives a `PeftModel` on the base that it names, and the adapter is
    frozen unless `is_trainable`.

    The experts of a quantized checkpoint stay packed, and `quantize`, "fp8", "mxfp4", "nvfp4" or "int4", packs those of
    any other. Packed experts are frozen; a `quantization_config` with `dequantize=True` unpacks them for training. With
    no `group`, the experts are spread over all ranks, which are joined first if need be. `backend`, `precision` and
    `invariant` are as in `parallelize`, and any other keyword goes to transformers.
    """
    private_names.LOADING.require()
    if is_deepspeed_zero3_enabled():
        raise ValueError("spread experts take ZeRO 1 or 2, not 3; to shard the weights too, use FSDP")
    options = {option: hf_kwargs.pop(option) for option in HostOptions.__annotations__ if option in hf_kwargs}
    chosen = checked_options({"backend": backend, **options}, transport)
    group = all_ranks() if group is None else group
    name = os.fspath(name_or_path)
    hub_options = {option: hf_kwargs.pop(option) for option in _HUB_OPTIONS if option in hf_kwargs}
    wants_info = hf_kwargs.pop("output_loading_info", False)
    load = functools.partial(_load, group, transport, placement, chosen, quantize, hf_kwargs)

    adapter = find_adapter(name, hub_options)
    if adapter is None:
        model, info = load(name, hub_options, model_class)
    else:
        model_class = model_class or (None if "architectures" in hf_kwargs else adapter.base_class)
        with adapter.naming_base():
            base, info = load(adapter.base, adapter.base_options, model_class, is_base=True)
        model = adapter.put_on(base, is_trainable)
    return (model, info) if wants_info else model


def _load(
    group: ProcessGroup,
    transport: TransportChoice,
    placement: PlacementChoice | None,
    chosen: ExpertOptions,
    quantize: str | None,
    hf_kwargs: dict[str, Any],
    name: str,
    hub_options: dict[str, Any],
    model_class: type | None,
    is_base: bool = False,
) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' account of the keys that it loaded. `is_base` says that it will get an adapter."""
    is_cut_short = "num_hidden_layers" in hf_kwargs
    dequantize = _wants_dequantized(hf_kwargs.pop("quantization_config", None), quantize, name)
    remote_code = {"trust_remote_code": hf_kwargs.pop("trust_remote_code", False)}
    variant = hf_kwargs.pop("variant", None)
    if folder := hf_kwargs.get("offload_folder"):  # The ranks' files have the same names.
        hf_kwargs["offload_folder"] = os.path.join(folder, f"rank-{dist.get_rank()}")

    with _patching_globals:
        config, hf_kwargs = read_config(name, hub_options | remote_code, hf_kwargs)
        quantization = take_quantization(config, name)
        if is_base and (kind := callable_class(config)):  # The adapter was trained, so its base has a forward.
            config.architectures = [kind.__name__]
        outline = build_outline(config, remote_code, model_class)
        files = find_files(name, variant, hub_options)
        checkpoint = read_checkpoint(files, outline, hf_kwargs.get("key_mapping"), quantization)
        check_experts(checkpoint, outline)
        commit = extract_commit_hash(files[0], None)
        origin = _describe(checkpoint, name, commit, config, outline, hub_options, remote_code)
        origin = dataclasses.replace(origin, packed=packed_source(checkpoint, files, quantization))
    transports = transports_for(outline, group, transport, placement, chosen)  # This may be a collective.
    shares = {prefix: built.layout.local_experts for prefix, built in transports.items()}
    dtype = _dtype(config, hf_kwargs)
    packed = read_packed(checkpoint, outline, shares, FORMATS[quantize] if quantize else None, dtype)
    if quantize and any(not isinstance(parts[0], FORMATS[quantize]) for parts in packed.values()):
        raise ValueError(f"{name} is quantized already, and would be rounded twice; leave out {quantize=}")
    if not dequantize:
        chosen.check(decoded_format=needs_decoding({parts[0].format.name for parts in packed.values()}))
    state = take_state(checkpoint, outline, shares, packed, dtype)
    # With FSDP's cpu_ram_efficient_loading, transformers would load the weights of the first rank alone.
    with _patching_globals, overriding(modeling_utils, is_fsdp_enabled=lambda: False):
        model, info = _born_sharded(type(outline), transports, packed, chosen).from_pretrained(
            None, config=outline.config, state_dict=state, output_loading_info=True, **hf_kwargs
        )

    model.__class__ = type(outline)
    model.name_or_path = model.config.name_or_path = name
    model._weight_conversions = checkpoint.conversions  # transformers has not seen the keys of packed experts.
    for prefix, module in expert_modules(model).items():
        _require_loaded(module, prefix, info["missing_keys"], name)
        install_stored(module, prefix, packed)
        if dequantize and is_packed(module):
            unpack_experts(module, model.dtype)
            module.requires_grad_(True)
        if quantize and not is_packed(module):
            quantize_experts(module, FORMATS[quantize])
    if model.can_generate() and "generation_config" not in hf_kwargs:
        with contextlib.suppress(OSError):  # The file is optional.
            model.generation_config = GenerationConfig.from_pretrained(name, **hub_options)
            origin = dataclasses.replace(origin, generation_settings=model.generation_config.to_dict())
    model_record(model).origin = dataclasses.replace(origin, unused={}) if is_cut_short else origin
    guard(model)
    return model, info


def _wants_dequantized(settings: Any, quantize: str | None, name: str) -> bool:
    """`settings` is a `quantization_config` of transformers, of which only `dequantize=True` is followed."""
    dequantize = settings.get("dequantize") if isinstance(settings, dict) else getattr(settings, "dequantize", False)
    if (settings and not dequantize) or quantize not in (None, *FORMATS):
        raise NotImplementedError(f"{name} cannot be quantized that way; pass quantize= one of {list(FORMATS)}")
    if dequantize and quantize:
        raise ValueError(f"dequantize=True unpacks the experts, and {quantize=} packs them; pass only one")
    return bool(dequantize)


def _describe(
    checkpoint: Checkpoint,
    name: str,
    commit: str | None,
    config: Any,
    outline: Any,
    hub_options: dict[str, Any],
    remote_code: dict[str, bool],
) -> Origin:
    origin = Origin(*whereabouts(name, commit, hub_options), layout_of(checkpoint), unused_tensors(checkpoint))
    published = copy.deepcopy(config)
    published.architectures = published_architectures(name, hub_options)
    if type(outline.config) is not type(config) and outline.can_generate():  # It is a multimodal model's language part.
        return dataclasses.replace(origin, outer_config=published)
    if type(outline).__name__ in (published.architectures or ()):
        return origin
    try:
        published_outline = build_outline(published, remote_code)
    except ValueError:  # The config names no class, and its family has no causal language model.
        return origin
    if type(published_outline) is type(outline):
        return origin
    # This is a model for another task, which has no use for the old head, nor for a weight under the head's key.
    heads = head_parameters(published_outline)
    locate = Locator(published_outline)
    unused = {key: weight for key, weight in origin.unused.items() if locate(key, weight).parameter not in heads}
    return dataclasses.replace(origin, layout=Layout(shapes=origin.layout.shapes), unused=unused)


def _require_loaded(module: Any, prefix: str, missing: Collection[str], name: str) -> None:
    """Also lets go of the mapped files."""
    for key, weight in expert_weights(module).items():
        if f"{prefix}.{key}" in missing and weight.numel():
            raise ValueError(f"{name} has no weights for {prefix}.{key}")
        if weight.untyped_storage().nbytes() > weight.nbytes:
            weight.data = weight.data.clone()


def _dtype(config: Any, hf_kwargs: dict[str, Any]) -> torch.dtype:
    asked = hf_kwargs.get("dtype", hf_kwargs.get("torch_dtype"))
    dtype = (config.dtype or torch.bfloat16) if asked in ("auto", None) else asked
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def _born_sharded(model_class: Any, transports: dict[str, Transport], packed: Packed, chosen: ExpertOptions) -> Any:
    """A stand-in that shards its experts before any weight loads, so that transformers' converters do the rest."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        model_class.__init__(self, *args, **kwargs)
        keep_shares(self, transports, chosen)
        for key in packed:  # Packed experts need no room in the model's dtype.
            prefix, _, name = key.rpartition(".")
            setattr(self.get_submodule(prefix), name, torch.nn.Parameter(self.get_parameter(key)[:0]))
        if packed:
            self._keys_to_ignore_on_load_missing = {
                *(self._keys_to_ignore_on_load_missing or ()),
                *(f"{re.escape(key)}$" for key in packed),
            }

    # transformers picks the converters by the class's name and module.
    return type(model_class.__name__, (model_class,), {"__init__": __init__, "__module__": model_class.__module__})
