"""What the ranks of a collective must agree on, in words."""

from typing import Any

from torch import Tensor

# What users call each collective, and the methods of a process group that run it in the supported torch releases.
_METHODS = {
    "all_reduce": ["allreduce"],
    "all_reduce_coalesced": ["allreduce_coalesced"],
    "all_gather": ["allgather"],
    "all_gather_coalesced": ["allgather_coalesced"],
    "all_gather_into_tensor": ["_allgather_base", "all_gather_single"],
    "all_gather_into_tensor_coalesced": ["allgather_into_tensor_coalesced", "all_gather_single_coalesced"],
    "all_to_all": ["alltoall"],
    "all_to_all_single": ["alltoall_base", "all_to_all_single"],
    "reduce_scatter_tensor": ["_reduce_scatter_base", "reduce_scatter_single"],
    "reduce_scatter_tensor_coalesced": ["reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"],
    **{name: [name] for name in ("barrier", "broadcast", "gather", "reduce", "reduce_scatter", "scatter")},
}
COLLECTIVES = {method: name for name, methods in _METHODS.items() for method in methods}
Splits = tuple[int, ...]


def describe(method: str, args: list[Any], size: int) -> tuple[str, Splits, Splits]:
    """A summary that must be equal on all ranks, and for an all-to-all the elements sent to and expected from each."""
    name = COLLECTIVES[method]
    if name == "all_to_all_single":
        output, source, output_splits, source_splits = args[:4]
        return f"{name}({source.dtype})", _elements(source, source_splits, size), _elements(output, output_splits, size)
    if name == "all_to_all":
        sends, receives = (tuple(tensor.numel() for tensor in tensors) for tensors in (args[1], args[0]))
        return f"{name}({args[1][0].dtype})", sends, receives
    # Only the root of a gather has outputs, and only the root of a scatter has inputs.
    common = {"gather": args[1:2], "scatter": args[:1]}.get(name, args)
    details = [f"{tensor.numel()} x {tensor.dtype}" for tensor in _tensors(common)]
    for options in args:
        if hasattr(options, "reduceOp"):
            details.append(options.reduceOp.op.name)
        if hasattr(options, "rootRank"):
            details.append(f"root {options.rootRank}")
    return f"{name}({'' if name == 'barrier' else ', '.join(details)})", (), ()


def _elements(tensor: Tensor, splits: list[int], size: int) -> Splits:
    if not splits:
        return (tensor.numel() // size,) * size
    return tuple(rows * tensor.shape[1:].numel() for rows in splits)


def _tensors(nested: object) -> list[Tensor]:
    if isinstance(nested, (list, tuple)):
        return [tensor for item in nested for tensor in _tensors(item)]
    return [nested] if isinstance(nested, Tensor) else []
