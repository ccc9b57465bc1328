"""Finding a pretrained model before the ranks start, so that a wrong name gets one plain message."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ep_moe.cli.configs.config_file import named_configs

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer


def require_base(name: str) -> str:
    """The model that an adapter is for, or `name` if that is a model itself."""
    from ep_moe.integrations.transformers.loading.adapters import find_adapter

    adapter = find_adapter(name, {}) if _is_adapter(name) else None
    if adapter is None:
        _read_config(name)
        return name
    with adapter.naming_base():
        _read_config(adapter.base)
    return adapter.base


def require_model(name: str) -> dict[str, object]:
    """Returns its config.json."""
    if _is_adapter(name):
        raise ValueError(f"{name} is an adapter; merge it into its base, or go on from its checkpoint with --resume")
    return _read_config(name)


def _is_adapter(name: str) -> bool:
    return Path(name, "adapter_config.json").is_file()


def _read_config(name: str) -> dict[str, object]:
    import ep_moe.integrations.transformers  # noqa: F401  (says how to install transformers if it is missing)

    # isort: split
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    path = Path(name)
    if not path.is_dir() and name.lower() in named_configs():
        raise ValueError(f"{name} is a layer config, for check, bench and train; this needs a pretrained model")
    if path.is_dir() and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{name} has no config.json, so it is not a model's folder")
    if not path.is_dir() and (path.exists() or name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise FileNotFoundError(f"{name} is neither a model's folder nor a name on the Hugging Face Hub")
    settings, _ = PreTrainedConfig.get_config_dict(name) if path.is_dir() else _from_hub(name)
    if "auto_map" in settings and settings.get("model_type") not in CONFIG_MAPPING:
        raise ValueError(
            f"{name} needs code of its own, which this command never runs; "
            "if you trust it, call ep_moe's from_pretrained with trust_remote_code=True"
        )
    return settings


def load_tokenizer(name: str) -> "Tokenizer":
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _from_hub(name: str) -> Any:
    from transformers import PreTrainedConfig

    retries = logging.getLogger("huggingface_hub.utils._http")
    retries.disabled, before = True, retries.disabled
    try:
        return PreTrainedConfig.get_config_dict(name)
    except OSError as error:
        raise OSError(f"{name} is not a folder here, and could not be fetched: {error}") from error
    finally:
        retries.disabled = before
