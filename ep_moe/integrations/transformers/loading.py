"""Loading a pretrained model straight into its expert-parallel form."""

import contextlib
import copy
import os
import re
import threading
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.distributed import ProcessGroup
from transformers import AutoConfig, DeepseekV3Config, GenerationConfig, PreTrainedConfig

from ep_moe.config import TransportConfig
from ep_moe.formats import PackedWeight
from ep_moe.integrations.transformers.files import Stored, find_files, read_share
from ep_moe.integrations.transformers.interface import expert_modules
from ep_moe.integrations.transformers.origin import Origin
from ep_moe.integrations.transformers.packing import FORMATS, install_stored, quantize_experts
from ep_moe.integrations.transformers.quantized import take_quantization
from ep_moe.integrations.transformers.records import is_packed, model_record
from ep_moe.integrations.transformers.sharding import guard, keep_shares, transports_for
from ep_moe.kernels import Backend
from ep_moe.layer.ownership import expert_weights
from ep_moe.placement.choice import PlacementChoice
from ep_moe.transport.base import Transport
from ep_moe.transport.choice import TransportChoice

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_patching_globals = threading.Lock()  # transformers does so while it loads, and simulated ranks are threads
Packed = dict[str, list[PackedWeight]]  # by parameter: one weight, or a gate and an up


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    group: ProcessGroup | None = None,
    *,
    transport: TransportChoice = TransportConfig(),
    placement: PlacementChoice | None = None,
    quantize: str | None = None,
    backend: Backend = "auto",
    **hf_kwargs: Any,
) -> Any:
    """`parallelize(Model.from_pretrained(...), group)`, without reading other ranks' experts.

    `Model` is the class that the config's `architectures` names, or else `AutoModelForCausalLM`. The experts of a
    block fp8 or MXFP4 checkpoint stay packed, and `quantize`, "fp8" or "mxfp4", packs those of any other. Packed
    experts are frozen. With no `group`, the experts are spread over all ranks, which are joined first if need be.
    """
    group = _all_ranks() if group is None else group
    name, is_cut_short = os.fspath(name_or_path), "num_hidden_layers" in hf_kwargs
    if hf_kwargs.get("quantization_config") or quantize not in (None, *FORMATS):
        raise NotImplementedError(f"{name} cannot be quantized that way; pass quantize='fp8' or quantize='mxfp4'")
    hub_options = {option: hf_kwargs.pop(option) for option in _HUB_OPTIONS if option in hf_kwargs}
    remote_code = {"trust_remote_code": hf_kwargs.pop("trust_remote_code", False)}
    variant, wants_info = hf_kwargs.pop("variant", None), hf_kwargs.pop("output_loading_info", False)
    if folder := hf_kwargs.get("offload_folder"):  # the ranks' files have the same names
        hf_kwargs["offload_folder"] = os.path.join(folder, f"rank-{dist.get_rank()}")
    with _patching_globals:
        config, hf_kwargs = _read_config(name, hub_options | remote_code, hf_kwargs)
        take_quantization(config, name)
        with torch.device("meta"):
            outline = _build(config, remote_code)
        transports = transports_for(outline, group, transport, placement)
        shares = {prefix: built.local_experts for prefix, built in transports.items()}
        stored = read_share(find_files(name, variant, hub_options), outline, shares)
        unused = {} if is_cut_short else {key: w for key, (w, place) in stored.items() if not place.parameter}
        state, packed = _split(stored, transports, _dtype(config, hf_kwargs))
        if quantize and any(not isinstance(parts[0], FORMATS[quantize]) for parts in packed.values()):
            raise ValueError(f"{name} is quantized already, and would be rounded twice; leave out {quantize=}")
        model, info = _born_sharded(type(outline), transports, packed, backend).from_pretrained(
            None, config=outline.config, state_dict=state, output_loading_info=True, **hf_kwargs
        )
    model.__class__ = type(outline)
    model.name_or_path = model.config.name_or_path = name
    where = {key: hub_options[key] for key in hub_options.keys() & {"cache_dir", "revision", "subfolder"}}
    model_record(model).origin = Origin(where, unused)
    for prefix, module in expert_modules(model).items():
        for key, weight in expert_weights(module).items():
            if f"{prefix}.{key}" in info["missing_keys"] and weight.numel():
                raise ValueError(f"{name} has no weights for {prefix}.{key}")
            if weight.untyped_storage().nbytes() > weight.nbytes:  # a view of the whole mapped file
                weight.data = weight.data.clone()
        install_stored(module, prefix, packed)
        if quantize and not is_packed(module):
            quantize_experts(module, FORMATS[quantize])
    if model.can_generate() and "generation_config" not in hf_kwargs:
        with contextlib.suppress(OSError):  # the file is optional
            model.generation_config = GenerationConfig.from_pretrained(name, **hub_options)
    guard(model)
    return (model, info) if wants_info else model


def _all_ranks() -> Any:
    """An ordinary Trainer script loads its model before anything has set up `torch.distributed`."""
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
        if (local_rank := dist.get_node_local_rank(fallback_rank=-1)) < 0:  # no launcher
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        else:
            if torch.cuda.is_available():
                torch.cuda.set_device(local_rank % torch.cuda.device_count())
            dist.init_process_group(backend)
    return dist.group.WORLD


def _read_config(name: str, options: dict[str, Any], hf_kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, and those of `hf_kwargs` that are not its fields."""
    source = hf_kwargs.pop("config", None) or name
    if isinstance(source, PreTrainedConfig):
        return copy.deepcopy(source), hf_kwargs
    dtypes = {option: hf_kwargs.pop(option) for option in ("dtype", "torch_dtype") if option in hf_kwargs}
    settings, _ = PreTrainedConfig.get_config_dict(source, **options)
    if settings.get("model_type") == "kimi_k2":  # DeepSeek-V3 under another name, with a copy of its code
        settings = {key: value for key, value in settings.items() if key not in ("model_type", "auto_map")}
        config, rest = DeepseekV3Config.from_dict(settings, return_unused_kwargs=True, **hf_kwargs)
    else:
        config, rest = AutoConfig.from_pretrained(source, return_unused_kwargs=True, **options, **hf_kwargs)
    rest.pop("name_or_path", None)
    return config, rest | dtypes


def _build(config: Any, remote_code: dict[str, bool]) -> Any:
    name = (config.architectures or [""])[0]
    if type(config) is getattr(named := getattr(transformers, name, None), "config_class", None):
        return named._from_config(config)  # type: ignore[union-attr]
    remote = (auto for auto, path in getattr(config, "auto_map", {}).items() if str(path).endswith(f".{name}"))
    auto_class = max(remote, key=len, default="AutoModelForCausalLM")  # not the bare AutoModel, if there is another
    return getattr(transformers, auto_class).from_config(config, **remote_code)


def _dtype(config: Any, hf_kwargs: dict[str, Any]) -> torch.dtype:
    asked = hf_kwargs.get("dtype", hf_kwargs.get("torch_dtype"))
    dtype = (config.dtype or torch.bfloat16) if asked in ("auto", None) else asked
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def _split(
    stored: dict[str, Stored], transports: dict[str, Transport], dtype: torch.dtype
) -> tuple[dict[str, Tensor], Packed]:
    """The state for transformers to load, and the experts that stay packed. Any other packed matrix is decoded."""
    state = {}
    pieces: dict[str, dict[int, dict[int, PackedWeight]]] = defaultdict(lambda: defaultdict(dict))
    for key, (weight, (parameter, part, expert)) in stored.items():
        if isinstance(weight, Tensor):
            state[key] = weight
        elif parameter and parameter.rpartition(".")[0] in transports:
            pieces[parameter][part][expert or 0] = weight
        elif parameter:
            state[key] = weight.decode(dtype).squeeze(0)
    stored.clear()
    return state, {name: [_stack(parts.pop(part)) for part in sorted(parts)] for name, parts in pieces.items()}


def _stack(by_expert: dict[int, PackedWeight]) -> PackedWeight:
    """A copy, even of one, which lets go of the mapped file."""
    weights = [by_expert[expert] for expert in sorted(by_expert)]
    return type(weights[0])(*map(torch.cat, zip(*(weight.tensors for weight in weights), strict=True)))


def _born_sharded(model_class: Any, transports: dict[str, Transport], packed: Packed, backend: Backend) -> Any:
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
