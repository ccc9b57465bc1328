"""Turn `compare.py`'s output into Markdown tables, and optionally a chart."""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import geometric_mean

TITLES = {
    "train": "Forward and backward",
    "fwd": "Forward",
    "decode1": "Decode, 1 token",
    "decode16": "Decode, 16 tokens",
    "decode128": "Decode, 128 tokens",
}
Times = dict[str, dict[str, float]]  # by shape, then by runner


def read(path: Path, clock: str) -> dict[str, Times]:
    """The times by that `clock` of the cases that gave right answers, by mode."""
    times: dict[str, Times] = defaultdict(lambda: defaultdict(dict))
    for row in (json.loads(line) for line in path.read_text().splitlines() if line.startswith("{")):
        if clock in row and row["error"] < 0.01:
            times[row["mode"]][row["shape"]][row["runner"]] = row[clock]
    return {mode: times[mode] for mode in TITLES if mode in times}


def speedup(times: dict[str, float]) -> float:
    return min(ms for runner, ms in times.items() if runner != "ep_moe") / times["ep_moe"]


def print_table(mode: str, device: Times, wall: Times) -> None:
    """Each cell has the device's time and then the wall's, but for a graph's replay, which has one time."""
    replayed = mode.startswith("decode")
    unit, scale, digits, clocks = ("µs", 1000, 0, [device]) if replayed else ("ms", 1, 2, [device, wall])
    runners = list(dict.fromkeys(runner for row in device.values() for runner in row))

    def cell(values: Iterable[float], digits: int = 2) -> str:
        first, *others = (f"{value:.{digits}f}" for value in values)
        return " ".join([first, *(f"({other})" for other in others)])

    print(f"### {TITLES[mode]}, {unit}\n")
    print(f"| Shape | {' | '.join(runners)} | Speed-up |\n|---|{'--:|' * (len(runners) + 1)}")
    for shape, row in device.items():
        cells = [cell((times[shape][r] * scale for times in clocks), digits) if r in row else "" for r in runners]
        print(f"| {shape} | {' | '.join(cells)} | {cell(speedup(times[shape]) for times in clocks)} |")
    means = cell(geometric_mean(map(speedup, times.values())) for times in clocks)
    print(f"| Geometric mean |{' |' * len(runners)} **{means}** |\n")


def draw(results: dict[str, Times], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 2.9), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (mode, times) in zip(panels, results.items(), strict=True):
        ratios = [speedup(row) for row in times.values()]
        bars = axes.barh(
            list(times), ratios, color=["#2a6f97" if round(ratio, 2) >= 1 else "#c1666b" for ratio in ratios]
        )
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(TITLES[mode], fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.25)
    panels[0].invert_yaxis()
    figure.supxlabel("Speed of ep_moe over the fastest other library in each case, by device time", fontsize=10)
    figure.savefig(path, dpi=130)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    results, by_wall = read(args.results, "device_ms"), read(args.results, "ms")
    for mode, times in results.items():
        print_table(mode, times, by_wall[mode])
    if args.chart:
        draw(results, args.chart)
