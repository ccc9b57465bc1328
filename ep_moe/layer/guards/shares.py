"""The tensor that a `state_dict` gives for one rank's experts. It knows which it holds, and that there are more."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn, Self, SupportsIndex

import torch
from torch import Tensor
from torch.distributed import ProcessGroup, distributed_c10d
from torch.utils.weak import WeakIdKeyDictionary

from ep_moe.distributed.ranks import wait_for_arrivals

_STORED_EXPERTS = "ep_moe_experts"  # The attribute of a pickled share, which is otherwise a plain tensor.
_PATIENCE_SECONDS = 20
_REMEDY = "call ep_moe.training.save_checkpoint and load_checkpoint on every rank"
_pickled = WeakIdKeyDictionary()  # For each group, how many shares this rank has pickled.


class Holding(NamedTuple):
    """Which of a layer's experts a tensor has along its first dimension."""

    experts: tuple[int, ...]
    num_experts: int
    group: ProcessGroup


class ExpertShare(Tensor):
    """A tensor with one rank's experts, which computes and copies as a plain one does.

    `torch.distributed.checkpoint` stores each expert at its place in the whole. A writer of raw memory, such as
    safetensors, raises. `as_subclass(torch.Tensor)` gives the plain tensor.
    """

    holding: Holding

    @classmethod
    def of(cls, tensor: Tensor, holding: Holding) -> Self:
        share = tensor.as_subclass(cls)
        share.holding = holding
        return share

    @property
    def whole_shape(self) -> torch.Size:
        return torch.Size((self.holding.num_experts, *self.shape[1:]))

    def size(self, dim: int | None = None) -> Any:
        """With no `dim`, the shape of all experts together, because a distributed checkpoint compares that."""
        return self.whole_shape if dim is None else self.shape[dim]

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operands = [*args, *kwargs.values()]
        with torch._C.DisableTorchFunctionSubclass():
            if function.__name__.startswith("_foreach_"):
                for row in zip(*(operand for operand in operands if isinstance(operand, (list, tuple))), strict=False):
                    _common_holding(row)
                return function(*args, **kwargs)
            holding = None if function.__name__ in _COMPARISONS else _common_holding(operands)
            result = function(*args, **kwargs)
            if holding is None or type(result) is not Tensor or function.__name__ in _INDEXING:
                return result
            is_alike = any(isinstance(operand, cls) and operand.shape == result.shape for operand in operands)
            return cls.of(result, holding) if is_alike else result

    # Copying and pickling

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        _require_every_rank_pickles(self.holding.group)
        plain = self.as_subclass(Tensor)
        setattr(plain, _STORED_EXPERTS, list(self.holding.experts))
        return plain.__reduce_ex__(protocol)

    def _refuse_raw_access(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"this tensor has {len(self.holding.experts)} of {self.holding.num_experts} experts, so a file of it "
            f"would lose the others; {_REMEDY}, or ep_moe.integrations.transformers.export"
        )

    data_ptr = untyped_storage = storage = _refuse_raw_access

    # The protocol of torch.distributed.checkpoint. Each expert is a chunk, so that any placement can read it.

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata  # The package is slow to import.

        if len(self) != len(self.holding.experts):
            raise NotImplementedError(f"this tensor mixes a rank's experts, so it has no place in a whole; {_REMEDY}")
        rest = self.shape[1:]
        return [
            ChunkStorageMetadata(offsets=torch.Size((expert, *[0] * len(rest))), sizes=torch.Size((1, *rest)))
            for expert in self.holding.experts
        ]

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        return write_items(key, self.__create_chunk_list__(), self.as_subclass(Tensor), self.whole_shape)

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        slot = self.holding.experts.index(index.offset[0])
        return self.as_subclass(Tensor)[slot, None]


_COMPARISONS = {"equal", "allclose", "isclose", "eq", "ne", "__eq__", "__ne__"}
_INDEXING = {"__getitem__", "index_select", "flip", "roll"}  # These may put the experts in another order.


def write_items(key: str, chunks: Iterable[Any], values: Tensor, whole_shape: torch.Size) -> list[Any]:
    """What `torch.distributed.checkpoint` needs in order to store the `chunks` of a tensor, which `values` holds."""
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

    properties = TensorProperties.create_from_tensor(values)
    return [
        WriteItem(
            MetadataIndex(key, chunk.offsets),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(chunk, properties, whole_shape),
        )
        for chunk in chunks
    ]


def experts_in(tensor: Tensor) -> tuple[int, ...] | None:
    """The experts of a share, also once it has been through a file. None for any other tensor."""
    if isinstance(tensor, ExpertShare):
        return tensor.holding.experts
    stored = getattr(tensor, _STORED_EXPERTS, None)
    return None if stored is None else tuple(stored)


def own_part(place: str, tensor: Tensor, holding: Holding) -> Tensor:
    """The experts of `holding` as a plain tensor, from a share that has them or from a tensor with all experts."""
    present = experts_in(tensor)
    plain = tensor if present is None else tensor.as_subclass(Tensor)  # A new object, without the mark.
    if present is None and tensor.shape[:1] == (holding.num_experts,) != (len(holding.experts),):
        present = tuple(range(holding.num_experts))
    if present is None or present == holding.experts:
        return plain
    if len(plain) != len(present) or not set(holding.experts) <= set(present):
        raise ValueError(
            f"this state_dict has the experts {list(present)} in {place}, "
            f"but this rank holds {list(holding.experts)}; {_REMEDY}"
        )
    return plain[[present.index(expert) for expert in holding.experts]]


def _common_holding(operands: Iterable[object]) -> Holding | None:
    holdings = [operand.holding for operand in operands if isinstance(operand, ExpertShare)]
    counts = Counter(holding.experts for holding in holdings)
    if len(counts) > 1:
        first, second, *_ = map(list, counts)
        raise ValueError(
            f"these tensors hold different experts, {first} and {second}, as they do after a rebalance; "
            "keep an average or a snapshot as a deepcopy of the model, which rebalance moves too"
        )
    return holdings[0] if holdings else None


def _require_every_rank_pickles(group: ProcessGroup) -> None:
    """Each rank may save a file of its own. Many scripts save on the first rank alone, which would lose experts."""
    store = distributed_c10d._get_process_group_store(group)  # A simulated group has none of its own.
    key = "ep_moe/pickled_shares"
    store.add(key, 1)
    _pickled[group] = _pickled.get(group, 0) + 1
    expected = _pickled[group] * group.size()
    if group.rank() == 0 and not wait_for_arrivals(store, key, expected, _PATIENCE_SECONDS):
        _pickled[group] -= 1
        raise RuntimeError(
            f"this state_dict has only the first rank's experts, and the other ranks did not save theirs within "
            f"{_PATIENCE_SECONDS} s; {_REMEDY}"
        )
