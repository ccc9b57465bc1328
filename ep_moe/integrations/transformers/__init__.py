"""Expert parallelism for transformers models."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError("this needs transformers: pip install 'transformers>=5.17'", name="transformers")

from ep_moe.integrations.transformers.loading import from_pretrained
from ep_moe.integrations.transformers.sharding import parallelize

__all__ = ["from_pretrained", "parallelize"]
