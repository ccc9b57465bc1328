"""What the ranks of a collective must agree on, in words."""

from typing import Any

from torch import Tensor

# The methods of a process group, under the names of every supported torch, and what users call them.
COLLECTIVES = {
    "allreduce": "all_reduce",
    "allreduce_coalesced": "all_reduce_coalesced",
    "allgather": "all_gather",
    "allgather_coalesced": "all_gather_coalesced",
    "_allgather_base": "all_gather_into_tensor",
    "all_gather_single": "all_gather_into_tensor",
    "allgather_into_tensor_coalesced": "all_gather_into_tensor_coalesced",
    "all_gather_single_coalesced": "all_gather_into_tensor_coalesced",
    "alltoall": "all_to_all",
    "alltoall_base": "all_to_all_single",
    "all_to_all_single": "all_to_all_single",
    "barrier": "barrier",
    "broadcast": "broadcast",
    "gather": "gather",
    "reduce": "reduce",
    "reduce_scatter": "reduce_scatter",
    "_reduce_scatter_base": "reduce_scatter_tensor",
    "reduce_scatter_single": "reduce_scatter_tensor",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_tensor_coalesced",
    "reduce_scatter_single_coalesced": "reduce_scatter_tensor_coalesced",
    "scatter": "scatter",
}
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


def _tensors(nested: Any) -> list[Tensor]:
    if isinstance(nested, (list, tuple)):
        return [tensor for item in nested for tensor in _tensors(item)]
    return [nested] if isinstance(nested, Tensor) else []
