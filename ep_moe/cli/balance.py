"""Plan a placement from a record of the experts' load, and show what it does for the ranks."""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ep_moe import files
from ep_moe.cli import destinations, plots, report
from ep_moe.cli.options import natural, positive
from ep_moe.layout.choice import choose_placements, write_placements
from ep_moe.layout.placement import Placement
from ep_moe.layout.planning import plan_placement
from ep_moe.training.load import read_record

_SHADES = " .:-=+*#%@"


class _Layer(NamedTuple):
    """Each load is over its mean."""

    experts: Tensor
    before: Tensor  # It has each rank's load.
    after: Tensor
    moved: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("record", type=Path, metavar="RECORD", help="from the --record-load of run or train")
    parser.add_argument("--ranks", type=positive, required=True, metavar="N", help="that share one set of experts")
    parser.add_argument(
        "--spare-slots", type=natural, metavar="N", help="for replicas, on all ranks together (default: 0, or as now)"
    )
    parser.add_argument("--current", type=Path, metavar="FILE", help="the placement in use, to change it little")
    parser.add_argument("--node-size", type=positive, metavar="N", help="ranks a node, to keep each group on one")
    parser.add_argument("--groups", type=positive, metavar="N", help="the router's groups (default: one a node)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="where to write the placement")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the loads, as .png, .svg or .pdf")


def main(args: argparse.Namespace) -> int:
    plots.require_plot(args.plot)
    destinations.require_file("--output", args.output, args.record)
    if args.groups and not args.node_size:
        raise ValueError("--groups needs --node-size")
    if args.node_size and args.current:
        raise ValueError("a plan by nodes starts afresh; leave out --current or --node-size")
    loads = read_record(args.record)
    if not any(load.any() for load in loads.values()):
        raise ValueError(f"{args.record} counts no tokens")
    sizes = {name: len(load) for name, load in loads.items()}
    old, new, layers = choose_placements(args.current or Placement.contiguous, sizes, args.ranks), {}, {}
    for name, load in loads.items():
        spare = old[name].spare_slots if args.spare_slots is None else args.spare_slots
        current = old[name] if args.current and spare == old[name].spare_slots else None
        new[name] = plan_placement(
            load, args.ranks, spare, current=current, ranks_per_node=args.node_size, num_groups=args.groups
        )
        layers[name] = _compare(load, old[name], new[name])
    if args.output:
        write_placements(args.output, new)
    if args.plot:
        _plot(layers, args.plot)
    hint = f"Wrote {args.output}; pass it as --placement" if args.output else "Pass --output FILE to keep the placement"
    is_piped = args.output and files.standard_stream(args.output) == 1
    print(_text(layers), hint, sep="\n", file=sys.stderr if is_piped else sys.stdout)
    return 0


def _compare(load: Tensor, old: Placement, new: Placement) -> _Layer:
    shares = load / load.sum() if load.any() else torch.ones_like(load) / len(load)
    before, after = (p.rank_loads((shares * 2**30).round()) * p.world_size / 2**30 for p in (old, new))
    moved = sum(len(set(now) - set(then)) for then, now in zip(old.experts, new.experts, strict=True))
    return _Layer(shares * len(shares), before, after, moved)


def _text(layers: dict[str, _Layer]) -> str:
    rows = [
        [name, *(f"{load.max():.3f}" for load in layer[:3]), layer.moved, f"|{_strip(layer.experts)}|"]
        for name, layer in layers.items()
    ]
    means = torch.tensor([[load.max() for load in layer[:3]] for layer in layers.values()]).mean(0)
    rows.append(["mean", *(f"{mean:.3f}" for mean in means), "", ""])
    header = ["layer", "busiest expert", "busiest rank", "once planned", "moved", "load by expert"]
    by_rank = (load.amax(0) for load in _stacked(layers)[1:])
    ranks = [[rank, f"{a:.3f}", f"{b:.3f}"] for rank, (a, b) in enumerate(zip(*by_rank, strict=True))]
    return "\n\n".join(
        [
            "Loads over their mean, on the recorded tokens. On others, expect the plan to do somewhat worse.",
            report.table(header, rows),
            report.table(["rank", "in its worst layer", "once planned"], ranks) + "\n",
        ]
    )


def _stacked(layers: dict[str, _Layer]) -> list[Tensor]:
    """The three loads, each with a row for each layer."""
    sides = zip(*(layer[:3] for layer in layers.values()), strict=True)
    return [pad_sequence(list(side), batch_first=True, padding_value=torch.nan) for side in sides]


def _strip(load: Tensor) -> str:
    """A character for each expert, or for the busiest of a few. The darkest is three times the mean."""
    groups = load.split(-(-len(load) // 64))
    return "".join(_SHADES[min(round(3 * float(group.max())), len(_SHADES) - 1)] for group in groups)


def _plot(layers: dict[str, _Layer], path: Path) -> None:
    from matplotlib.colors import TwoSlopeNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    experts, before, after = _stacked(layers)
    figure = Figure(figsize=(12, 5), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True, width_ratios=[2, 1, 1])
    scales = [TwoSlopeNorm(1, 0, max(float(load.nan_to_num().max()), 1.1)) for load in (experts, before, before)]
    titles = [
        "By expert",
        *(f"By rank, {when}: busiest {x.amax(1).mean():.2f}" for when, x in (("before", before), ("after", after))),
    ]
    for panel, load, scale, title in zip(panels, (experts, before, after), scales, titles, strict=True):
        image = panel.imshow(load.numpy(), cmap="coolwarm", norm=scale, aspect="auto", interpolation="nearest")
        panel.set(title=title, xlabel="expert" if load is experts else "rank")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
        if load is not before:
            figure.colorbar(image, label="load over the mean")
    panels[0].set(ylabel="layer")
    plots.save(figure, path)
