"""Python runs this first in each process that a test starts."""

import gc

gc.set_threshold(50_000)  # by default, collecting takes a quarter of torch's import
