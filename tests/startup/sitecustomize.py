"""Python runs this first in each process that a test starts."""

import gc

gc.set_threshold(50_000)  # a full collection visits all of torch and transformers
