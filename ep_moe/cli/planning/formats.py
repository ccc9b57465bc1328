"""All that a plan knows of packed formats."""

import functools
from typing import Any

import torch

from ep_moe.formats import FORMATS
from ep_moe.integrations.quantization.settings import take_quantization


def take_format(config: Any, name: str) -> str | None:
    """The format in which the loader will keep this checkpoint's experts. Raises for one that it would refuse."""
    format_name = take_quantization(config, name).narrowest_format
    # DeepSeek-V4 names the format of its dense weights, and has this field for its experts.
    return "mxfp4" if format_name and getattr(config, "expert_dtype", None) == "fp4" else format_name


@functools.cache
def packed_bytes(format_name: str, rows: int, columns: int) -> int:
    """Of one expert's matrix. Raises a `ValueError` if the format cannot hold that shape."""
    return FORMATS[format_name].quantize(torch.zeros(1, rows, columns)).nbytes
