"""Finding the model that a PEFT adapter's folder is meant for, and putting the adapter on it."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.utils import CONFIG_NAME, find_adapter_config_file

from ep_moe import files

_CLASSES_OF_TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


class Adapter(NamedTuple):
    """Where an adapter is, and what it adapts.

    Attributes:
        name: The adapter's folder, or its name on the Hub.
        hub_options: They find the adapter.
        base: The folder or name of the model that it adapts.
        base_options: They find that model, which has a revision of its own.
        base_class: None for a causal language model, whose class the base's config names.
    """

    name: str
    hub_options: dict[str, Any]
    base: str
    base_options: dict[str, Any]
    base_class: Any

    @contextmanager
    def naming_base(self) -> Iterator[None]:
        """The user has never typed the base's name, so an error about it says where that name comes from."""
        try:
            yield
        except OSError as error:
            raise OSError(f"{self.name} is an adapter for {self.base}, which did not load: {error}") from error

    def put_on(self, base: Any, is_trainable: bool) -> Any:
        from peft import PeftModel

        # By default, PEFT leaves out the weights that do not fit the model, with only a warning.
        return PeftModel.from_pretrained(
            base,
            self.name,
            is_trainable=is_trainable,
            strict_adapter_check="error",
            torch_device="cpu",
            **self.hub_options,
        )


def find_adapter(name: str, hub_options: dict[str, Any]) -> Adapter | None:
    """None if `name` holds no adapter. As in transformers, a model in the adapter's own folder is its base."""
    path = find_adapter_config_file(name, **hub_options)
    if path is None:
        return None
    if importlib.util.find_spec("peft") is None:
        raise ModuleNotFoundError(f"{name} is an adapter, which needs PEFT: pip install 'peft>=0.22'", name="peft")
    with files.blaming(path):
        settings = files.parse_json(files.read_text(path))
    if Path(name, hub_options.get("subfolder", ""), CONFIG_NAME).is_file():
        return Adapter(name, hub_options, name, hub_options, _base_class(settings))
    base = settings.get("base_model_name_or_path")
    if not base:
        raise ValueError(f"{path} names no base model; load that model, and pass it to PeftModel.from_pretrained")
    base_options = hub_options | {"revision": settings.get("revision")}
    base_options.pop("subfolder", None)
    return Adapter(name, hub_options, base, base_options, _base_class(settings))


def _base_class(settings: dict[str, Any]) -> Any:
    """PEFT notes the adapter's task, or else the class of its base."""
    noted = (settings.get("auto_mapping") or {}).get("base_model_class", "")
    return getattr(transformers, _CLASSES_OF_TASKS.get(settings.get("task_type") or "", noted), None)
