"""Guards against tools that take a rank's experts for a weight that is equal on all ranks.

None of them knows a tool by name. `shares` marks what a `state_dict` gives, `optimizers` tries each optimizer on a
small example, and `audit` has the ranks compare samples of their tensors from time to time.
"""
