"""Draws the README's picture from the comparison of `fnpar compare fashion_mnist`.

python benchmarks/scaling_plot.py runs/fashion_mnist-compare > docs/images/scaling.svg
"""

import sys

import matplotlib.style
from matplotlib.figure import Figure

from fnpar.reporting import plots, read_runs, scaling, settings

TITLE = "Fashion-MNIST accuracy after two epochs of SGD"
LABELS = {
    "adasum": "Adasum",
    "adascale": "AdaScale",
    "mean, best rate": "Mean, retuned",
    "mean, lowest rate": "Mean, at one replica's rate",
}
GREY = "#727a84"  # Legible on a light page and on a dark one.
STYLE = {
    **dict.fromkeys(["axes.spines.left", "axes.spines.right", "axes.spines.top"], False),
    **dict.fromkeys(["text.color", "axes.edgecolor", "axes.labelcolor", "grid.color"], GREY),
    **dict.fromkeys(["xtick.color", "ytick.color"], GREY),
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.alpha": 0.3,
    "lines.markersize": 5.5,
    "svg.fonttype": "none",
    "ytick.left": False,
}

if __name__ == "__main__":
    series = scaling.find_series(settings.find_settings(read_runs(sys.argv[1:])), "accuracy")
    with matplotlib.style.context(["default", plots.STYLE, STYLE]):
        figure = Figure((7.5, 4.3), layout="constrained")
        plot = plots.Plot(figure.subplots())
        scaling.draw(series, "accuracy", plot)
        plot.axes.minorticks_off()
        plot.axes.set_title(TITLE, loc="left", pad=30, weight="bold")
        samples = [plot.line(line, [], [], {}) for line in series]
        labels = [LABELS[line.label] for line in series]
        plot.axes.legend(samples, labels, loc=(0, 1.02), ncols=4, frameon=False, columnspacing=1)
        # Transparent, and in a grey that suits both, since a picture cannot tell a page's theme.
        metadata = {"Title": TITLE, "Date": None, "Creator": None}
        figure.savefig(sys.stdout, format="svg", transparent=True, metadata=metadata)
