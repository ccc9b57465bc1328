"""The header that opens every call. From it, all ranks learn at once whether the call is valid.

Its size depends on no argument of the call, because gloo and NCCL abort or hang when sizes differ. Its fixed words are
a failure flag and the signature. The rest is for the transport's use or, after a failure, for the error's text.
"""

import functools
import struct
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ep_moe.distributed.collective import start_all_to_all, usable_device
from ep_moe.kernels.memory import lasting_copy
from ep_moe.kernels.types import SECTIONS

STEPS = 1021  # A signature's `step` takes this many values.
ANY = -1  # A word with this value agrees with every other.
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# The failure flag is 0 or one of these.
_REFUSED = 1
_OUT_OF_MEMORY = 2
_COUNTS_WANTED = 3
_STRIDE = 32  # The headers of consecutive steps lie this many words apart, which keeps them all equally aligned.


class Refusal(ValueError):
    """Raised on every rank at the same point, so the group stays usable."""


class PeerOutOfMemory(Refusal, torch.OutOfMemoryError):
    """A caller who catches this and retries with a smaller batch does so on every rank."""


class CountsWanted(Refusal):
    """The call may borrow, so all ranks plan it again, and share their counts first."""


class Signature(NamedTuple):
    """What the ranks must agree on, since it decides which transfers follow and how wide they are."""

    num_experts: int
    hidden_size: int
    top_k: int
    dtype: torch.dtype
    x_requires_grad: bool
    weights_require_grad: bool
    output_requires_grad: bool
    max_tokens: int  # 0 means no limit.
    chunks: int
    fp8: bool
    placement: int  # This is a digest of the placement.
    replica_gradient_size: int  # This counts one expert's trained values, if there are replicas.
    max_imbalance_percent: int = 0  # 0 means no bound.
    invariant: bool = False  # If so, each assignment is planned as a token of its own.
    fp8_precision: bool = False
    may_borrow: bool = False
    lent_weights: int = 0  # With `borrow=True`, this is a digest of the experts' shapes, dtypes and needed gradients.
    # The ranks may differ in these two, since each goes by its own sizes.
    waves: int = 1  # This rank proposes that many.
    least_excess: int = 0  # Unless 0, this rank wants loans if the busiest has that many assignments over the mean.
    step: int = ANY  # This is a digest of which layer calls, and of the backwards since the last call.


FIXED_WORDS = 1 + len(Signature._fields)
WORDS = FIXED_WORDS + 292 + 2 * SECTIONS
WAVES_WORD = 1 + Signature._fields.index("waves")
LEAST_EXCESS_WORD = 1 + Signature._fields.index("least_excess")
_OUT_OF_STEP = "out of step: all ranks must build their layers, call them and run their backwards in the same order"
# What it means when a rank's header first differs at each word.
COMPLAINTS = (
    "refused the call, for bad input or for more than max_tokens tokens; its own error names the cause",
    *(f"disagrees on {name}" for name in Signature._fields if name != "step"),
    f"is {_OUT_OF_STEP}",
)
_TEXT = struct.Struct(f"<{WORDS - FIXED_WORDS}i")


@functools.cache
def whole(signature: Signature, device: torch.device) -> Tensor:
    """`[WORDS]`, as a view into a cached table of headers. Only the first `FIXED_WORDS` mean anything."""
    table = _headers_of_all_steps(signature._replace(step=ANY), device)
    start = (signature.step - ANY) * _STRIDE
    return table[start : start + WORDS]


@functools.cache
def fixed_words(signature: Signature, device: torch.device) -> Tensor:
    return whole(signature, device)[:FIXED_WORDS]


@functools.cache
def _headers_of_all_steps(signature: Signature, device: torch.device) -> Tensor:
    """They are made at once, so that a new step copies nothing to the device."""
    words = [_DTYPES.index(field) if isinstance(field, torch.dtype) else int(field) for field in signature]
    table = torch.zeros(STEPS + WORDS // _STRIDE + 2, _STRIDE, dtype=torch.int32, device="cpu")
    table[:, 1:FIXED_WORDS] = torch.tensor(words, device="cpu")
    table[:, FIXED_WORDS - 1] += torch.arange(len(table), device="cpu")
    return lasting_copy(table.flatten(), device)


def refusal(error: Exception | None, device: torch.device) -> Tensor:
    """The header of a call that has failed: on this rank with `error`, or else on another."""
    text = b"" if error is None else (str(error) or repr(error)).encode()[: _TEXT.size]
    flag = _OUT_OF_MEMORY if isinstance(error, (torch.OutOfMemoryError, MemoryError)) else _REFUSED
    if isinstance(error, CountsWanted):
        flag = _COUNTS_WANTED
    words = *[flag] * FIXED_WORDS, *_TEXT.unpack(text.ljust(_TEXT.size))
    return torch.tensor(words, dtype=torch.int32, device=device)


def exchange(group: ProcessGroup, sent: Tensor) -> Tensor:
    """Send all ranks one header `[WORDS]`, or each its own, and return theirs."""
    return start_all_to_all(group, sent.expand(group.size(), WORDS), overlap=False).wait()


def any_failed(headers: list[list[int]]) -> bool:
    return any(failed for failed, *_ in headers)


def verify(headers: list[list[int]], cause: Exception | None = None) -> None:
    """Raise ValueError if a rank has refused the call, or if the ranks' signatures differ."""
    if any_failed(headers):
        raise _refusals(headers) from cause
    for word, (name, kind) in enumerate(Signature.__annotations__.items(), 1):
        if len({words[word] for words in headers} - {ANY}) <= 1:
            continue
        if name == "step":
            raise Refusal(f"the ranks are {_OUT_OF_STEP}")
        values = [_DTYPES[words[word]] if kind is torch.dtype else kind(words[word]) for words in headers]
        opinions = ", ".join(f"rank {rank} has {value}" for rank, value in enumerate(values))
        raise Refusal(f"the ranks disagree on {name}: {opinions}")


def explain(group: ProcessGroup, error: Exception | None, device: torch.device) -> NoReturn:
    """Raise, on every rank, the errors of those that have one."""
    headers = exchange(group, refusal(error, usable_device(group, device)))
    raise _refusals(headers.tolist()) from error


def _refusals(headers: list[list[int]]) -> Refusal:
    messages = []
    for rank, words in enumerate(headers):
        text = _TEXT.pack(*words[FIXED_WORDS:]).strip()
        if words[0] not in (0, _COUNTS_WANTED) and text:
            messages.append(f"rank {rank}: {text.decode(errors='replace')}")
    if not messages and any(flag == _COUNTS_WANTED for flag, *_ in headers):
        return CountsWanted()
    kind = PeerOutOfMemory if any(flag == _OUT_OF_MEMORY for flag, *_ in headers) else Refusal
    return kind("; ".join(messages))
