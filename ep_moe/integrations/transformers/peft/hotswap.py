"""PEFT's `hotswap_adapter` for the experts' adapters.

It copies a file's tensors straight into the parameters, past every hook of a module. So the one function that does the
copying is wrapped. The wrapper changes nothing for a model without our experts.
"""

import functools
from typing import Any

from peft.utils import hotswap
from torch import Tensor, nn


@functools.cache  # The function is wrapped only once.
def serve_hotswapping() -> None:
    stock = hotswap.hotswap_adapter_from_state_dict

    @functools.wraps(stock)
    def swap(model: nn.Module, state_dict: dict[str, Tensor], *args: Any, **kwargs: Any) -> None:
        stock(model, _fitted(model, state_dict), *args, **kwargs)

    hotswap.hotswap_adapter_from_state_dict = swap


def _fitted(model: nn.Module, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    fitted = dict(state_dict)
    for prefix, module in getattr(model, "_orig_mod", model).named_modules():
        if hasattr(type(module), "fit_factor"):
            for letter in "AB":
                for adapter in module.lora_A:
                    key = f"{prefix}.lora_{letter}.{adapter}.weight"
                    if key in state_dict:
                        fitted[key] = module.fit_factor(letter, adapter, state_dict[key])
    return fitted
