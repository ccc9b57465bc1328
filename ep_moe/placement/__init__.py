"""Which rank holds which experts: the `Placement`, planning one, and splitting a batch over its replicas."""
