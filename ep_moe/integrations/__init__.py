"""Hosts that `ep_moe` plugs into. Each loads on first use, but the guards against their misuse are always on."""

import importlib
from types import ModuleType

from ep_moe.integrations.guards import register_hosts

register_hosts()


def __getattr__(name: str) -> ModuleType:
    if name in ("accelerate", "ddp", "deepspeed", "fsdp", "megatron", "torchtitan", "transformers", "vllm"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
