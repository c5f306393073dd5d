"""Draws the README's table of speeds as docs/speed.svg: python -m benchmarks.headline"""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

_ROOT = Path(__file__).parents[1]


def main() -> None:
    rows = re.findall(
        r"^\| (.+?) \| (.+?) \| ([\d.]+)\N{MULTIPLICATION SIGN} \|", (_ROOT / "README.md").read_text(), re.M
    )
    ratios = [float(ratio) for *_, ratio in rows]
    figure = Figure(figsize=(9, 0.8 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7ab0" if ratio >= 1 else "#d9822b" for ratio in ratios]
    names = [name.replace("`", "") for name, *_ in rows]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    for place, (_, peer, ratio) in enumerate(rows):
        where = max(float(ratio), 1), place
        axes.annotate(f"{ratio}x {peer}", where, (4, 0), textcoords="offset points", va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(xlim=(0.4, 16), ylim=(len(rows) - 0.4, -0.6), xlabel="speed on an H100, relative to the peer")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.hashsalt": "same ids in every run", "svg.fonttype": "none"}):
        figure.savefig(_ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
