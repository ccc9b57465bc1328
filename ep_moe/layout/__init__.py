"""Which rank holds which experts, and how to plan that."""
