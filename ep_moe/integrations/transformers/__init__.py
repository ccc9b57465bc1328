"""transformers models on our kernels. Importing this registers `experts_implementation="ep_moe"`."""

import importlib.util
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError("this needs transformers: pip install 'transformers>=5.17'", name="transformers")

from ep_moe.integrations.private import transformers as private_names
from ep_moe.integrations.transformers.exporting.checkpoint import export
from ep_moe.integrations.transformers.exporting.streaming import whole_weights
from ep_moe.integrations.transformers.generation.prompts import generate
from ep_moe.integrations.transformers.interface import is_peft_imported
from ep_moe.integrations.transformers.loading.pretrained import from_pretrained
from ep_moe.integrations.transformers.plugins import register
from ep_moe.integrations.transformers.routing.padding import skip_padding
from ep_moe.integrations.transformers.routing.replay import record_routing, replay_routing
from ep_moe.integrations.transformers.sharding import parallelize


def _notice_peft(module: nn.Module, name: str, child: nn.Module | None) -> None:
    """torch calls this whenever a module takes another in. `private/transformers.py` says why it must."""
    if name in ("model", "base_model") and child is not None and is_peft_imported():
        from ep_moe.integrations.transformers.peft.layers import notice

        notice(module, child)


private_names.EXPERTS.require()
register()
register_module_module_registration_hook(_notice_peft)


def __getattr__(name: str) -> Any:
    if name == "Trainer":  # It is slow to import, and the only name that needs accelerate.
        if importlib.util.find_spec("accelerate") is None:
            raise ModuleNotFoundError("Trainer needs accelerate: pip install accelerate", name="accelerate")
        return importlib.import_module(f"{__name__}.trainer.trainer").Trainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "export",
    "from_pretrained",
    "generate",
    "parallelize",
    "record_routing",
    "register",
    "replay_routing",
    "skip_padding",
    "whole_weights",
]
