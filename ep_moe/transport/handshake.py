"""The counts exchange that opens a dispatch. It also settles, on all ranks at once, whether the call is valid.

The message's size depends on no argument of the call, because gloo and NCCL abort or hang when sizes differ.
For each peer it holds: a failure flag, the signature, the rows and records to come, and the count per expert.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_COUNTS_IN_MESSAGE = 256  # a rank with more experts gets its counts in a second message
_EXPLANATION_BYTES = 512


class Signature(NamedTuple):
    """What the ranks must agree on, since it decides which collectives follow and how wide they are."""

    num_experts: int
    hidden_size: int
    top_k: int
    dtype: torch.dtype
    x_requires_grad: bool
    weights_require_grad: bool
    output_requires_grad: bool


class Splits(NamedTuple):
    """How many items go to each rank, and how many come from each."""

    send: list[int]
    receive: list[int]

    def reversed(self) -> "Splits":
        return Splits(self.receive, self.send)


class Agreement(NamedTuple):
    rows: Splits
    records: Splits
    rows_from: Tensor  # [ranks] `rows.receive`, on the device
    counts: Tensor  # [ranks, experts per rank] records that each source sends each local expert


_ROWS = 1 + len(Signature._fields)
_HEADER = _ROWS + 2


@functools.lru_cache(maxsize=256)
def constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Cached, since a copy to a GPU syncs with the host."""
    return torch.tensor(values, dtype=torch.int32, device=device)


def agree(
    group: ProcessGroup, signature: Signature, rows: Tensor, counts: Tensor, failed: Tensor, check: Callable[[], None]
) -> Agreement:
    """Tell each rank its `rows [ranks]` and `counts [ranks, experts per rank]`, with one host sync.

    If `failed` is set on this rank, `check` must raise the ValueError that explains it.
    """
    ranks, width = counts.shape
    words = tuple(_DTYPES.index(field) if isinstance(field, torch.dtype) else int(field) for field in signature)
    status = torch.cat([failed.int().view(1), constant(words, counts.device)]).expand(ranks, -1)
    totals = torch.stack([rows, counts.sum(1, dtype=torch.int32)], dim=1)
    sent = torch.cat([status, totals, pad(counts, (0, _COUNTS_IN_MESSAGE - width))], dim=1)
    received = _exchange(group, sent)
    mine, theirs = torch.stack([sent[:, :_HEADER], received[:, :_HEADER]]).mT.tolist()
    if any(theirs[0]):
        try:
            check()
        except ValueError as error:
            _raise_everywhere(group, counts.device, error)
        _raise_everywhere(group, counts.device, None)
    _compare_signatures(theirs[1:_ROWS])
    counts = received[:, _HEADER : _HEADER + width] if width <= _COUNTS_IN_MESSAGE else _exchange(group, counts)
    row_splits, record_splits = map(Splits, mine[_ROWS:], theirs[_ROWS:])
    return Agreement(row_splits, record_splits, received[:, _ROWS], counts)


def refuse(group: ProcessGroup, device: torch.device, error: Exception) -> NoReturn:
    """Join the peers' `agree` with the failure flag set, and raise `error`'s message on every rank."""
    if group.name() == "nccl" and device.type != "cuda":
        device = torch.device("cuda")
    _exchange(group, torch.ones(group.size(), _HEADER + _COUNTS_IN_MESSAGE, dtype=torch.int32, device=device))
    _raise_everywhere(group, device, error)


def _exchange(group: ProcessGroup, sent: Tensor) -> Tensor:
    received = sent.new_empty(sent.shape)
    dist.all_to_all_single(received, sent.contiguous(), group=group)
    return received


def _raise_everywhere(group: ProcessGroup, device: torch.device, error: Exception | None) -> NoReturn:
    text = b"" if error is None else (str(error) or repr(error)).encode()[:_EXPLANATION_BYTES]
    mine = torch.tensor(list(text.ljust(_EXPLANATION_BYTES)), dtype=torch.uint8, device=device)
    texts = [
        bytes(row).decode(errors="replace").strip() for row in _exchange(group, mine.expand(group.size(), -1)).tolist()
    ]
    raise ValueError("; ".join(f"rank {rank}: {text}" for rank, text in enumerate(texts) if text)) from error


def _compare_signatures(fields: list[list[int]]) -> None:
    for name, words in zip(Signature._fields, fields, strict=True):
        if len(set(words)) > 1:
            kind = Signature.__annotations__[name]
            values = [_DTYPES[word] if kind is torch.dtype else kind(word) for word in words]
            opinions = ", ".join(f"rank {rank} has {value}" for rank, value in enumerate(values))
            raise ValueError(f"the ranks disagree on {name}: {opinions}")
