"""Draws times against sizes, both on logarithmic scales."""

from pathlib import Path

from matplotlib.figure import Figure

# By name, the seconds at each size.
Lines = dict[str, dict[int, float]]


def draw(panels: dict[str, Lines], size_label: str, path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True)
    for panel, (title, lines) in zip(axes, panels.items()):
        for name, times in lines.items():
            panel.loglog(list(times), [1000 * time for time in times.values()], marker=".", label=name)
        panel.set(title=title, xlabel=size_label)
        panel.grid(alpha=0.3)
    axes[0].set_ylabel("ms")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="upper center", bbox_to_anchor=(0.5, 0), ncols=5)
    figure.savefig(path, dpi=90, bbox_inches="tight")
