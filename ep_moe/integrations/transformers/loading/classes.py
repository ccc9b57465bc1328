"""Which of transformers' classes loads a checkpoint, and how that differs from the class that it was saved from."""

import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, DeepseekV3Config, GenerationMixin, PreTrainedConfig


def read_config(name: str, options: dict[str, Any], hf_kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, and those of `hf_kwargs` that are not its fields."""
    source = hf_kwargs.pop("config", None) or name
    if isinstance(source, PreTrainedConfig):
        return copy.deepcopy(source), hf_kwargs
    dtypes = {option: hf_kwargs.pop(option) for option in ("dtype", "torch_dtype") if option in hf_kwargs}
    settings, _ = PreTrainedConfig.get_config_dict(source, **options)
    if settings.get("model_type") == "kimi_k2":  # This is DeepSeek-V3 under another name, with a copy of its code.
        settings = {key: value for key, value in settings.items() if key not in ("model_type", "auto_map")}
        config, rest = DeepseekV3Config.from_dict(settings, return_unused_kwargs=True, **hf_kwargs)
    else:
        config, rest = AutoConfig.from_pretrained(source, return_unused_kwargs=True, **options, **hf_kwargs)
    rest.pop("name_or_path", None)
    return config, rest | dtypes


def published_architectures(name: str, options: dict[str, Any]) -> list[str] | None:
    """Those in the checkpoint's own config.json, whatever the caller has put in their place."""
    try:
        settings, _ = PreTrainedConfig.get_config_dict(name, **options)
    except OSError:  # The caller has passed a config for a folder that has none.
        return None
    return settings.get("architectures")


def build_outline(config: Any, remote_code: dict[str, bool], model_class: Any = None) -> Any:
    """`model_class`, or the one that `architectures` names, on the meta device. It may be for a part of `config`."""
    name = (config.architectures or [""])[0]
    named: Any = model_class or getattr(transformers, name, None)
    with torch.device("meta"):
        parts: list[Any] = [config, *(getattr(config, key, None) for key in config.sub_configs)]
        for part in parts:
            if type(part) is getattr(named, "config_class", None):
                part.dtype = part.dtype or config.dtype
                return named._from_config(part)
        if model_class is not None:
            if not hasattr(model_class, "from_config"):
                raise ValueError(f"model_class={model_class!r} is no Auto class, and no class of {config.model_type}")
            return model_class.from_config(config, **remote_code)
        remote = (auto for auto, path in getattr(config, "auto_map", {}).items() if str(path).endswith(f".{name}"))
        # The longest name passes over the bare AutoModel, if there is another.
        auto_class = max(remote, key=len, default="AutoModelForCausalLM")
        return getattr(transformers, auto_class).from_config(config, **remote_code)


def callable_class(config: Any) -> Any:
    """The class that `architectures` names, or None. Of one that only joins other models, the language model's."""
    kind: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if kind is None or kind.forward is not nn.Module.forward:
        return kind
    parts = (type(getattr(config, key, None)) for key in config.sub_configs)  # Qwen3-Omni's thinker is such a part.
    classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return next((classes[part] for part in parts if part in classes), kind)


def causal_architecture(name: str) -> list[str] | None:
    """The `architectures` that load a checkpoint as a causal language model. Raises for a model of another kind."""
    config, _ = read_config(name, {"trust_remote_code": False}, {})
    kind = callable_class(config)
    text = config.get_text_config()
    sees_ahead = getattr(text, "is_causal", True) is False or getattr(text, "use_bidirectional_attention", "") == "all"
    if sees_ahead or config.is_encoder_decoder or not (kind is None or issubclass(kind, GenerationMixin)):
        raise ValueError(
            f"{name} is a {config.model_type if kind is None else kind.__name__} that is no causal language model, so "
            "it cannot learn to predict the next token; train it with ep_moe.integrations.transformers.Trainer"
        )
    return config.architectures if kind is None else [kind.__name__]


def head_parameters(outline: Any) -> set[str]:
    """The names of those that make the class's own outputs, such as a language model's or a classifier's logits."""
    heads = {outline.get_output_embeddings(), *(part for part in outline.children() if isinstance(part, nn.Linear))}
    return {
        name
        for prefix, module in outline.named_modules()
        if module in heads
        for name, _ in module.named_parameters(prefix)
    }
