"""accelerate for a model whose experts are spread over ranks."""

import importlib.util

if importlib.util.find_spec("accelerate") is None:
    raise ModuleNotFoundError("this needs accelerate: pip install 'accelerate>=1.16'", name="accelerate")

from ep_moe.integrations.accelerate.accelerator import Accelerator
from ep_moe.integrations.private.accelerate import ACCELERATE

ACCELERATE.require()

__all__ = ["Accelerator"]
