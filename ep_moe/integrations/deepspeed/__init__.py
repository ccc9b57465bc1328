"""DeepSpeed, both ways: our kernels under its AutoEP, and our layers inside its engine."""

import importlib.util

if importlib.util.find_spec("deepspeed") is None:
    raise ModuleNotFoundError("this needs DeepSpeed: pip install 'deepspeed>=0.19.8'", name="deepspeed")

from ep_moe.integrations.deepspeed.autoep import accelerate
from ep_moe.integrations.deepspeed.engine import adopt_engines
from ep_moe.integrations.deepspeed.own_layers import expert_group, prepare
from ep_moe.integrations.private.deepspeed import DEEPSPEED

DEEPSPEED.require()
adopt_engines()

__all__ = ["accelerate", "expert_group", "prepare"]
