"""The table, the JSON and the plot."""

import dataclasses
import json
import statistics
from importlib.util import find_spec
from pathlib import Path

from .timing import Row

_PER_UNIT = {"TFLOP/s": 1e12, "GFLOP/s": 1e9, "GB/s": 1e9, "M lines/s": 1e6}


def _figure(row: Row, seconds: float) -> str:
    return f"{row.work / seconds / _PER_UNIT[row.unit]:.4g}" if row.work else f"{seconds * 1e3:.4g}"


def line(row: Row) -> str:
    ratio = f"{row.ratio:.2f}x" if row.ratio else ""
    peers = ", ".join(f"{who} {_figure(row, seconds)}" for who, seconds in row.peer_seconds.items())
    ours = f"{_figure(row, row.seconds):>7} {row.unit if row.work else 'ms':7}"
    return f"{row.suite:9} {row.name:44} {ours} {ratio:>7}  {peers}{f' ({row.note})' if row.note else ''}"


def _summary(name: str, rows: list[Row], failures: list[str]) -> str:
    ratios, floors = [row.ratio or 0 for row in rows], rows[0].floors
    mean, lowest = statistics.geometric_mean(ratios), min(ratios)
    summary = f"{name}: geometric mean {mean:.2f}x, lowest {lowest:.2f}x, {len(rows)} rows"
    if failed := sum(f" {name}: " in failure for failure in failures):
        return f"{summary}; INCOMPLETE, since {failed} more failed"
    if not floors:
        return summary
    is_met = all(found >= floor for found, floor in zip((mean, lowest), floors, strict=False))
    return f"{summary}; at least {' / '.join(map(str, floors))}: {'met' if is_met else 'MISSED'}"


def means(rows: list[Row], failures: list[str]) -> list[str]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        if row.group and row.ratio:
            groups.setdefault(f"{row.suite}, {row.group}", []).append(row)
    return [_summary(*group, failures) for group in groups.items()]


def save(rows: list[Row], info: dict[str, str], folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    table, picture = folder / "bench.json", folder / "bench.png"
    records = [{**dataclasses.asdict(row), "ratio": row.ratio} for row in rows]
    table.write_text(json.dumps({"info": info, "rows": records}, indent=1))
    compared = [row for row in rows if row.ratio]
    if not compared or not find_spec("matplotlib"):
        return [table]
    _plot(compared, info["device"] if info["backend"] == "cuda" else "CPU backend", picture)
    return [table, picture]


def _plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [row.ratio or 1 for row in rows]
    colours = ["#2a7ab0" if ratio >= 1 else "#d9822b" for ratio in ratios]
    bars = axes.barh(
        [f"{row.suite}: {row.name}" for row in rows], [r - 1 for r in ratios], left=1, color=colours
    )
    axes.bar_label(bars, [f"{row.ratio:.2f}x {row.peer}" for row in rows], padding=3, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.3g}x")
    axes.set(xlim=(min(*ratios, 1) / 12, max(*ratios, 1) * 12), ylim=(len(rows), -1), title=title)
    axes.set_xlabel("speed, relative to the fastest peer")
    axes.tick_params(labelsize=8)
    figure.savefig(path, dpi=120)
