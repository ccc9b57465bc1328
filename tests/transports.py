"""Every transport, in a form that simulated ranks can run. The `kind` fixture gives each in turn."""

import functools

from cases import DEVICE
from stand_ins import PeerThreads, StreamedThreads

from ep_moe import AllToAll, StaticAllToAll, simulate
from ep_moe.testing.conformance import MOST_TOKENS, check_transport

KINDS = {
    "all_to_all": AllToAll,
    "streamed": StreamedThreads,
    "static": functools.partial(StaticAllToAll, max_tokens=MOST_TOKENS),
    "peer_memory": functools.partial(PeerThreads, max_tokens=MOST_TOKENS),
}


def with_room(kind, tokens, **options):
    return functools.partial(
        kind, **options, **({} if kind in (AllToAll, StreamedThreads) else dict(max_tokens=max(tokens, 1)))
    )


def conform(transport, ranks, **options):
    results = simulate(lambda group: check_transport(transport, group, device=DEVICE, **options), ranks)
    assert len(results[0]) >= 10
