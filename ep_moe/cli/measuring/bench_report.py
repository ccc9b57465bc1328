"""Showing what `ep-moe bench` measured, from the summary that it prints as JSON."""

from pathlib import Path
from typing import Any

from ep_moe.cli import plots
from ep_moe.cli.measuring import overlap, recorded_load
from ep_moe.cli.report import size, table


def text(summary: dict[str, Any]) -> str:
    ceiling, modes = summary["ceiling"], summary["modes"]

    def rate(result: dict[str, Any], unit: str) -> str:
        return f"{result[unit]:.3g} ({result[unit] / ceiling[unit]:.0%})"

    totals = [
        [
            mode,
            f"{r['ms']:.3f}",
            rate(r, "TFLOP/s"),
            rate(r, "TB/s"),
            size(r["peak_bytes"]) if r["peak_bytes"] else "-",
            size(r["wire_bytes"]),
        ]
        for mode, r in modes.items()
    ]
    stages = [
        [stage, *(f"{r['stages_ms'][stage]:.3f}" if stage in r["stages_ms"] else "-" for r in modes.values())]
        for stage in _stage_names(summary)
    ]
    return "\n\n".join(
        [
            f"{_title(summary)}\nMeasured ceilings: {ceiling['TFLOP/s']:.3g} TFLOP/s, {ceiling['TB/s']:.3g} TB/s",
            *([summary["link"]] if "link" in summary else []),
            table(["", "ms", "TFLOP/s", "TB/s of weights", "peak memory", "to other ranks"], totals),
            table(["stage, ms", *modes], stages),
            *([_overlap_table(modes)] if any("routed_ms" in result for result in modes.values()) else []),
            *([_borrowing_table(summary)] if "load" in summary else []),
        ]
    )


def _overlap_table(modes: dict[str, Any]) -> str:
    """What is exposed is the time beyond that of the experts alone."""

    def cells(times: dict[str, float], name: str) -> list[str]:
        ms, alone = times[name], times[overlap.ALONE]
        return [f"{ms:.3f}", f"{ms - alone:.3f}", f"{ms / alone:.2f}"]

    columns = [result["routed_ms"] for result in modes.values()]
    rows = [[name, *(cell for times in columns for cell in cells(times, name))] for name in columns[0]]
    return table(["routed experts", *(title for mode in modes for title in (f"{mode} ms", "exposed", "ratio"))], rows)


def _borrowing_table(summary: dict[str, Any]) -> str:
    """The gain is over the same load with no borrowing."""
    columns = [result["under_load"] for result in summary["modes"].values()]
    rows = []
    for name in columns[0]:
        row = [name]
        for column in columns:
            found = column[name]
            gain = column[recorded_load.UNBALANCED]["ms"] / found["ms"]
            row += f"{found['ms']:.3f}", f"{gain:.2f}", f"{found['busiest_rank']:.2f}"
        rows.append(row)
    titles = [title for mode in summary["modes"] for title in (f"{mode} ms", "gain", "busiest rank")]
    return f"Under the load of {summary['load']['layer']}\n" + table(["routed experts", *titles], rows)


def plot(summary: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, modes = Figure(figsize=(10, 3.2), layout="constrained"), summary["modes"]
    axes, left = figure.subplots(), [0.0] * len(modes)
    for stage in _stage_names(summary):
        widths = [result["stages_ms"].get(stage, 0.0) for result in modes.values()]
        axes.barh(list(modes), widths, left=left, label=stage)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.set(xlabel="ms")
    axes.invert_yaxis()
    figure.suptitle(_title(summary), fontsize=10)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    plots.save(figure, path)


def _title(summary: dict[str, Any]) -> str:
    return f"{summary['config']}, {summary['tokens']} tokens a rank, {summary['setting']}, {summary['device']}"


def _stage_names(summary: dict[str, Any]) -> list[str]:
    names = dict.fromkeys(stage for result in summary["modes"].values() for stage in result["stages_ms"])
    return sorted(names, key=lambda name: name == "other")
