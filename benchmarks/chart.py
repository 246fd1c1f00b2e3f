"""The chart of the image filters' times."""

from pathlib import Path

from benchmarks.images import Row

_COLOURS = {"dnnbind": "#1f6fb4", "PyTorch": "#e07b39", "A copy of the image": "#b5b5b5"}


def draw(rows: list[Row], gpu: str, path: Path) -> None:
    """Save one group of bars for each row. Needs Matplotlib."""
    from matplotlib.figure import Figure  # noqa: PLC0415

    labels, *series = zip(*rows, strict=True)
    figure = Figure((8, 4.6), layout="constrained")
    axes = figure.subplots()
    for i, ((name, colour), times) in enumerate(zip(_COLOURS.items(), series, strict=True)):
        places = [row + 0.28 * (i - 1) for row in range(len(rows))]
        axes.bar_label(
            axes.barh(places, times, 0.26, color=colour, label=name), fmt=" %.0f", size=8
        )
    axes.set(title=f"Filtering 7680x4320 RGB on an {gpu}", xlabel="µs; shorter is faster")
    axes.set_yticks(range(len(rows)), labels)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
