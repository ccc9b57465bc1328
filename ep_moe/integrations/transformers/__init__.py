"""transformers models on our kernels. Importing this registers `experts_implementation="ep_moe"`."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError("this needs transformers: pip install 'transformers>=5.17'", name="transformers")

from ep_moe.integrations.transformers.exporting import export
from ep_moe.integrations.transformers.generation import generate
from ep_moe.integrations.transformers.loading import from_pretrained
from ep_moe.integrations.transformers.plugins import register
from ep_moe.integrations.transformers.sharding import parallelize

register()

__all__ = ["export", "from_pretrained", "generate", "parallelize", "register"]
