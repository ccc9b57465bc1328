"""Levelling the ranks' loads by trading experts. Each step takes memory in proportion to the number of slots.

A `table [ranks, slots]` has the expert in each slot, or a negative mark. `piece[table]` is each slot's load.
"""

import numpy as np

_LEAST_GAIN = 1e-4  # of a rank's mean load
_MANY_TRADES = 16  # fewer are each chosen with care, which moves fewer experts


def level_ranks(table: np.ndarray, piece: np.ndarray, enough: float) -> None:
    """Trade the busiest rank's experts for lighter ones, until its load is low `enough` or no trade helps."""
    for _ in range(table.size):
        totals = piece[table].sum(1)
        if totals.max() <= enough:
            return
        if not (_trade_many(table, piece, totals, enough) or _trade_one(table, piece, totals)):
            return


def _trade_many(table: np.ndarray, piece: np.ndarray, totals: np.ndarray, enough: float) -> bool:
    """If many trades are due, swap the busiest rank's heaviest experts for the idlest rank's lightest, all at once."""
    if table.shape[1] < _MANY_TRADES:
        return False
    busiest = table[totals.argmax()]
    idlest = table[totals.argmin()]
    given = _tradable_slots(busiest, idlest, piece)[::-1]
    taken = _tradable_slots(idlest, busiest, piece)
    count = min(len(given), len(taken))
    reliefs = piece[busiest[given[:count]]] - piece[idlest[taken[:count]]]
    wanted = min(totals.max() - enough, enough - totals.min())
    count = int(np.searchsorted(reliefs[reliefs > 0].cumsum(), wanted))
    if count < _MANY_TRADES:
        return False
    given = given[:count]
    taken = taken[:count]
    busiest[given], idlest[taken] = idlest[taken], busiest[given]
    return True


def _tradable_slots(mine: np.ndarray, theirs: np.ndarray, piece: np.ndarray) -> np.ndarray:
    """Those of one rank whose experts the other lacks, lightest first."""
    slots = np.flatnonzero((mine >= 0) & ~np.isin(mine, theirs))
    return slots[piece[mine[slots]].argsort(kind="stable")]


def _trade_one(table: np.ndarray, piece: np.ndarray, totals: np.ndarray) -> bool:
    """Make the trade that leaves the lowest peak on the busiest rank and its partner, if that is a gain."""
    busiest = int(totals.argmax())
    pieces = piece[table]
    order = pieces[busiest].argsort(kind="stable")
    offers = pieces[busiest, order]
    offer_of_expert = np.full(len(piece), -1)
    offer_of_expert[table[busiest, order]] = np.arange(len(order))
    shared = offer_of_expert[table]  # for each slot, the offer of the same expert, or -1

    # For each slot, the ideal offer would level the two ranks. The best is the nearest below or above that.
    ideal = pieces + (totals[busiest] - totals)[:, None] / 2
    candidates = _nearest_offers(shared, np.searchsorted(offers, ideal))
    reliefs = np.append(offers, np.inf)[candidates] - pieces
    peaks = np.maximum(totals[busiest] - reliefs, totals[:, None] + reliefs)
    peaks[:, (shared >= 0) | (table < 0)] = np.inf
    side, rank, theirs = np.unravel_index(peaks.argmin(), peaks.shape)
    if peaks[side, rank, theirs] > totals[busiest] - _LEAST_GAIN:
        return False
    mine = order[candidates[side, rank, theirs]]
    table[busiest, mine], table[rank, theirs] = table[rank, theirs], table[busiest, mine]
    return True


def _nearest_offers(shared: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """`[2, ranks, slots]`: the last offer before each cut and the first from it on, among those that the rank lacks.

    Where there is none, the index is just outside the offers.
    """
    width = shared.shape[1]
    is_open = np.ones((len(shared), width + 2), bool)  # with an end mark on each side
    ranks, slots = np.nonzero(shared >= 0)
    is_open[ranks, shared[ranks, slots] + 1] = False
    offers = np.arange(-1, width + 1)
    before = np.maximum.accumulate(np.where(is_open, offers, -1), axis=1)
    after = np.minimum.accumulate(np.where(is_open, offers, width)[:, ::-1], axis=1)[:, ::-1]
    return np.stack([np.take_along_axis(before, cuts, 1), np.take_along_axis(after, cuts + 1, 1)])
