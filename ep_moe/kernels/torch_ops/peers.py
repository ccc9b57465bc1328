"""Writing into the other ranks' memory, and the barrier that makes such writes safe to read."""

from torch import Tensor

from ep_moe.kernels.torch_ops.rows import sum_rows
from ep_moe.kernels.torch_ops.streams import poll
from ep_moe.kernels.torch_ops.wire import address_tokens
from ep_moe.kernels.types import Inbox


def address_to_peers(ids: Tensor, weights: Tensor, homes: Tensor, inbox: Inbox, tally: Tensor) -> Tensor:
    """`address_tokens`, with the records written to each inbox, `[2, ranks, share, K]`. Returns the positions."""
    ranks = len(inbox.peers)
    positions, records = address_tokens(ids, weights, homes, ranks, inbox.share, tally)
    for theirs, its_records in zip(inbox.peers, records, strict=True):
        theirs.view(2, ranks, inbox.share, -1)[:, inbox.rank] = its_records
    tally[2] += records[1:].nbytes
    return positions


def spread_to_peers(x: Tensor, positions: Tensor, inbox: Inbox, sent: Tensor) -> None:
    """`spread_rows`, where position `i` is row `i % share` of this rank's block in the inbox of rank `i // share`.

    The sum of the counters `sent` grows by the bytes written to other ranks.
    """
    token, k = (positions >= 0).nonzero(as_tuple=True)
    write_to_peers(x[token], positions[token, k], inbox, sent)


def sum_to_peers(rows: Tensor, positions: Tensor, weights: Tensor | None, inbox: Inbox, sent: Tensor) -> None:
    """`sum_rows`, with sum `i` written to position `i` as in `spread_to_peers`, unless it has no terms."""
    busy = (positions >= 0).any(1).nonzero()[:, 0]
    write_to_peers(sum_rows(rows, positions, weights)[busy], busy, inbox, sent)


def copy_busy_rows(rows: Tensor, positions: Tensor) -> Tensor:
    """Rows whose positions are all -1 may be left undefined."""
    return rows.clone()


def barrier(
    arrivals: Tensor,
    flags: Inbox,
    headers: Inbox,
    header: Tensor | None,
    complaints: tuple[str, ...] | None,
    timeout: float,
    steps: int,
) -> None:
    """Wait until every rank's earlier writes are visible here. After `timeout` seconds, fail and name the absent rank.

    This rank's count `arrivals [1]` grows by `steps`. It announces that count in its row of every rank's `flags`, and
    waits until all rows of its own have reached it. So one rank's long step pairs with several short ones of another.
    A `header` first lands in its row of every rank's `headers`. With `complaints`, `assert_agreement` follows.
    """
    arrival = int(arrivals.add_(steps))
    for their_flags, their_headers in zip(flags.peers, headers.peers, strict=True):
        if header is not None:
            their_headers[flags.rank, : len(header)] = header
        their_flags[flags.rank] = arrival
    absent = poll(lambda: [rank for rank, (seen,) in enumerate(flags.rows.tolist()) if seen < arrival], timeout)
    if absent:
        raise RuntimeError(f"ep_moe: rank {absent[0]} did not arrive within the timeout")
    if header is not None and complaints is not None:
        assert_agreement(header, headers.rows, complaints)


def assert_agreement(mine: Tensor, theirs: Tensor, complaints: tuple[str, ...]) -> None:
    """Fail with "rank r <complaint>" at the first leading word of `theirs [ranks, words]` that is not as in `mine`.

    A word of -1 agrees with any.
    """
    mine = mine[: len(complaints)]
    theirs = theirs[:, : len(complaints)]
    for rank, word in ((theirs != mine) & (theirs != -1) & (mine != -1)).nonzero().tolist():
        raise RuntimeError(f"ep_moe: rank {rank} {complaints[word]}")


def write_to_peers(rows: Tensor, positions: Tensor, inbox: Inbox, sent: Tensor | None) -> None:
    for rank, theirs in enumerate(inbox.peers):
        its = positions // inbox.share == rank
        theirs[inbox.rank * inbox.share + positions[its] % inbox.share] = rows[its]
        if sent is not None and rank != inbox.rank:
            sent[0] += rows[its].nbytes
