"""That marks stand where their values are."""

import re
import runpy
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fnpar.reporting import read_runs, scaling
from fnpar.reporting.settings import find_settings
from fnpar.reporting.thinning import thin
from tests.reporting.support import rows, section, ticks, write_comparison, write_run


@given(st.integers(1, 3000), st.integers(1, 3), st.integers(0, 99))
def test_thinning_keeps_the_extremes_and_the_gaps(length, seeds, seed):
    values = np.random.default_rng(seed).standard_cauchy((seeds, length + 1))
    values[0, seed % length] = np.nan
    steps = np.arange(1.0, length + 2)
    curve = thin([(steps, 2 * steps, row) for row in values], 100)
    assert len(curve.x) <= 100
    assert curve.x[-1] == 2 * steps[-1]
    assert (np.nanmin(curve.low), np.nanmax(curve.high)) == (np.nanmin(values), np.nanmax(values))
    assert curve.broken.sum() == 1


def test_one_spike_in_a_long_run_is_drawn_at_its_step_and_height(report, tmp_path):
    losses = [1.0] * 5000
    losses[1249] = 4.0
    run = write_run(tmp_path / "run", losses=losses, finished=False)
    figure = report(run).find(".//figure")
    band = figure.find(".//path[@fill-opacity]").get("d")
    points = np.array(re.findall(r"\d+", band), int).reshape(-1, 2)
    assert len(points) <= 480
    height = 10 * ticks(figure, "y")["4"]
    assert points[points[:, 1].argmin()] == pytest.approx([250, height], abs=3)


def marks(figure):
    """The place of each marker, in percent, by its tooltip."""
    return {
        mark.findtext("title"): pytest.approx([float(mark.get(a)[:-1]) for a in "xy"], abs=0.2)
        for mark in figure.iterfind(".//g[@data-line]/use")
    }


def test_a_value_between_gaps_a_gap_and_a_peak_are_marked_on_a_logarithmic_axis(report, tmp_path):
    losses = [2.0] * 98 + [None, 0.1, None] + [2.0] * 48 + [1e6] + [0.02] * 50
    figure = report(write_run(tmp_path / "a", losses=losses, finished=False)).find(".//figure")
    x, y, found = ticks(figure, "x"), ticks(figure, "y"), marks(figure)
    assert y["0.1"] - y["1"] == pytest.approx(y["0.3"] - y["3"], abs=0.2)
    assert found["a: 0.1"] == [x["100"], y["0.1"]]
    assert found["a: not finite"] == [50.5, 0]
    assert found["a: up to 1M"] == [x["150"], 0]


SCORES = {
    ("adasum", 1, 0.1): [0.90, 0.88],
    ("adasum", 8, 0.1): [0.86, "pending"],
    ("mean", 1, 0.1): [0.90, 0.88],
    ("mean", 1, 0.4): [0.80, 0.82],
    ("mean", 8, 0.1): [0.70, 0.74],
    ("mean", 8, 0.4): [0.83, 0.85],
    ("mean", 8, 1.6): [0.99, "diverged"],
    ("sum", 8, 0.1): ["diverged", "diverged"],
}


def test_a_comparison_shows_each_methods_best_and_lowest_rate(report, tmp_path):
    body = report(write_comparison(tmp_path / "sweep", SCORES))
    alone = "89.00% 88.00 to 90.00% rate 0.1, 2 seeds"
    assert [list(row.values()) for row in rows(section(body, "accuracy-by-replica-count"))] == [
        ["adasum", alone, "86.00% rate 0.1, 1 seed"],
        ["mean, best rate", alone, "84.00% 83.00 to 85.00% rate 0.4, 2 seeds"],
        ["mean, lowest rate", alone, "72.00% 70.00 to 74.00% rate 0.1, 2 seeds"],
        ["sum", "\u2013", "\u2013 rate 0.1, 2 of 2 diverged"],
    ]
    figure = body.find(".//figure")
    x, y, found = ticks(figure, "x"), ticks(figure, "y"), marks(figure)
    assert found["adasum, 1 replica: 89%"] == [x["1"], 0.8 * y["90%"] + 0.2 * y["85%"]]
    assert found["mean, best rate, 8 replicas"] == [x["8"], y["85%"]]  # The whisker's top.
    assert found["sum, 8 replicas: 2 seeds diverged"] == [x["8"], 100]


def test_without_accuracy_the_lowest_loss_is_the_best(tmp_path):
    for name, (replicas, rate, loss) in enumerate([(1, 1, 0.5), (4, 1, 0.9), (4, 2, 0.7)]):
        write_run(tmp_path / str(name), replicas=replicas, rate=rate, losses=[loss], accuracy=None)
    settings = find_settings(read_runs(list(tmp_path.iterdir())))
    assert scaling.choose_metric(settings) == "loss"
    best, lowest = scaling.find_series(settings, "loss")
    assert (best.label, [p.mean for p in best.points]) == ("adasum, best rate", [0.5, 0.7])
    assert [p.mean for p in lowest.points] == [0.5, 0.9]


def test_the_readmes_picture_is_drawn(tmp_path, monkeypatch, capsys):
    scores = {key: seeds for key, seeds in SCORES.items() if key[0] != "sum"}
    monkeypatch.setattr(sys, "argv", ["", str(write_comparison(tmp_path / "sweep", scores))])
    runpy.run_path(Path(__file__).parents[2] / "benchmarks/scaling_plot.py", run_name="__main__")
    labels = {text.text for text in ET.fromstring(capsys.readouterr().out).iterfind(".//{*}text")}
    assert {"Adasum", "Mean, retuned", "Replicas", "1", "8", "70%", "90%"} <= labels
