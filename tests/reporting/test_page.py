"""What the page says of runs, sound and otherwise."""

import base64
import io
import json
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fnpar.reporting import read_runs, render
from tests.reporting.support import (
    parse,
    rows,
    section,
    text,
    ticks,
    write_comparison,
    write_lines,
    write_run,
)

STOP = '{"event": "stop", "step": 4}\n'


def append(path, content):
    with path.open("a") as file:
        file.write(content)


def pixels(image):
    return np.array(Image.open(io.BytesIO(base64.b64decode(image.get("src").split(",")[1]))))


def test_one_run_is_summed_up_without_importing_jax(tmp_path):
    write_run(tmp_path / "one")
    program = """
import os, sys
from fnpar.cli.main import main
before = dict(os.environ)
os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"  # As a notebook sets it.
main(["report", "one"])
assert not {"jax", "matplotlib.pyplot"} & set(sys.modules)
assert os.environ == before
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    body = parse((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert rows(section(body, "summary")) == [
        {
            "Run": "one",
            "Status": "finished",
            "Validation accuracy": "90.00%",
            "Validation loss": "0.25",
            "Replicas": "8",
            "Devices": "2",
            "Steps": "4",
            "Examples": "400",
            "Time": "1.5 s",
            "Examples/s": "200",
            "Sent per device": "4 kB",
        }
    ]
    ends = {"step": "4 Step", "examples": "400 Examples", "seconds": "1.5 Time, s"}
    for axis, end in (ends | {"bytes": "4 kB Bytes sent"}).items():
        figures = body.findall(f".//div[@class='by by-{axis}']//figure")
        titles = [figure.findtext("figcaption") for figure in figures]
        assert titles == ["Training loss", "Validation loss", "Validation accuracy"]
        assert all(end in text(figure) for figure in figures)


def test_a_single_device_gets_words_and_no_empty_chart(report, tmp_path):
    by_bytes = report(write_run(tmp_path / "one", sent=0)).find(".//div[@class='by by-bytes']")
    assert text(by_bytes).startswith("This run sent 0 bytes")
    assert by_bytes.find(".//svg") is None


def test_runs_are_shown_for_what_they_are(report, tmp_path):
    write_run(tmp_path / "nan", losses=[2, 1e30, None, None, None], finished=False, rate=1)
    write_run(tmp_path / "skip", losses=[2, 1, 1, None], finished=False, rate=2)
    append(write_run(tmp_path / "term", finished=False, rate=3) / "events.jsonl", STOP)
    summary = write_run(tmp_path / "early", rate=4) / "summary.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"stopped_early": True}))
    (write_run(tmp_path / "lost", rate=5) / "metrics.jsonl").unlink()
    (tmp_path / "fit").mkdir()
    write_lines(tmp_path / "fit/metrics.jsonl", [{"step": 1, "gan": {"d": 1}, "each": [1, 2]}])
    write_lines(tmp_path / "fit/events.jsonl", [{"event": "finish", "step": 1}])
    body = report("nan", "skip", "term", "early", "lost", "fit", "./fit/")
    assert {row["Run"]: row["Status"] for row in rows(section(body, "summary"))} == {
        "rate 1 nan": "diverged",
        "rate 2 skip": "unfinished",
        "rate 3 term": "interrupted",
        "rate 4 early": "stopped early",
        "rate 5 lost": "finished",
        "fit": "finished",
    }
    for words in ("rate 1: up to 1e30", "rate 1: not finite", "Training gan/d"):
        assert words in text(section(body, "training"))
    assert "lost : There is no metrics.jsonl" in text(body)
    assert "No config is known for fit" in text(section(body, "config"))


def test_damaged_lines_are_named_and_the_rest_is_drawn(cli, tmp_path):
    run = write_run(tmp_path / "run", finished=False)
    append(run / "metrics.jsonl", '\0\0\n[]\n{"step": 2}\n{"step": 5, "loss": 1}\n{"step": 6, "lo')
    (run / "config.toml").write_text("[model")
    code, _, error = cli("report", "run")
    body = parse(Path("report.html").read_text(encoding="utf-8"))
    assert code == 0
    for words in (
        "Line 5 of metrics.jsonl is not JSON",
        'Line 6 of metrics.jsonl has no whole "step"',
        "Line 7 of metrics.jsonl has step 2 after step 4",
        "Line 9 of metrics.jsonl is cut short",
        "config.toml is damaged",
    ):
        assert words in error
        assert words in text(body)
    assert rows(section(body, "summary"))[0]["Steps"] == "5"


def test_neither_the_files_encodings_nor_matplotlibs_settings_change_the_page(tmp_path):
    run = write_run(tmp_path / "run")
    before = render(read_runs([run]))
    for path, encoding in zip(sorted(run.iterdir()), ["utf-8-sig", "utf-16"] * 2, strict=True):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    with matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight", "font.size": 30}):
        chosen = matplotlib.rcParams.copy()
        assert render(read_runs([run])) == before
        assert dict.items(matplotlib.rcParams) == dict.items(chosen)


def test_restarts_skips_and_outliers_are_listed(report, tmp_path):
    extra = {1: {"skipped": 1, "outliers": []}, 2: {"outliers": [5]}, 4: {"outliers": [5]}}
    extra[3] = {"skipped": 2, "noise_scale": 300}
    run = write_run(tmp_path / "run", fields=extra.get, finished=False)
    start = json.loads((run / "events.jsonl").read_text())
    # The third launch goes back behind the second, whose steps are then no part of the run.
    later = [{"step": 3, "bytes_per_step": 10**6}, {"step": 2, "devices": 4, "bytes_per_step": 50}]
    write_lines(run / "events.jsonl", [start, *(start | changes for changes in later)])
    body = report(run)
    (row,) = rows(section(body, "restarts-and-skipped-steps"))
    assert row["Restarts"] == "2 at step 3; 2 (devices 2 \u2192 4)"
    assert row["Skipped updates"] == "2 at step 1; 3"
    assert rows(section(body, "summary"))[0]["Sent per device"] == "2.1 kB"
    (row,) = rows(section(body, "replicas-out-of-line"))
    assert (row["Replica"], row["Out of line in"], row["Steps"]) == ("5", "2 of 3 checks", "2 to 4")
    assert "run: 300" in text(section(body, "noise-scale"))


def test_every_layer_has_a_row_in_order_and_in_its_colour(report, tmp_path):
    layers = {f"block{i}": 0.125 if i % 2 else 1 for i in reversed(range(161))}
    body = report(write_run(tmp_path / "run", fields=lambda step: {"orthogonality": layers}))
    maps = body.findall(".//figure[@class='map']")
    assert [x.text for m in maps for x in m.iter("bdi")] == [f"block{i}" for i in range(161)]
    assert text(maps[0].find("div[@class='lasts']")).startswith("1.00 0.12 1.00")
    key, cells = (pixels(image) for image in list(body.iter("img"))[:2])
    cells = np.array(np.split(cells, len(list(maps[0].iter("bdi")))))
    assert key[0, 0].sum() < key[0, -1].sum()
    assert (cells[0::2] == key[0, -1]).all()
    assert (cells[1::2] == key[0, 0]).all()


def test_a_heat_maps_columns_stand_at_their_steps_and_gaps_are_clear(report, tmp_path):
    logged = {1: 1.0, 2: None, 8: 0.01}
    extra = {step: {"orthogonality": {"w": value}} for step, value in logged.items()}
    run = write_run(tmp_path / "run", losses=[1] * 8, fields=lambda step: extra.get(step, {}))
    key, cells = map(pixels, report(run).iter("img"))
    for step, stretch in enumerate(np.split(cells[0], 8), 1):
        assert (stretch == {1: key[0, -1], 2: 0}.get(step, key[0, 0])).all()


def test_seeds_are_grouped_and_labels_hold_the_keys_that_differ(report, tmp_path):
    write_run(tmp_path / "a", accuracy=0.8, replicas=32, model={"name": "mlp", "hidden": [4]})
    write_run(tmp_path / "b", accuracy=0.7, seed=0)
    write_run(tmp_path / "c", accuracy=0.9, seed=1)
    body = report("a", "b", "c")
    summary = [(r["Setting"], r["Validation accuracy"]) for r in rows(section(body, "summary"))]
    assert summary == [
        ("8 replicas", "80.00% 70.00 to 90.00%"),
        ("32 replicas, hidden [4]", "80.00%"),
    ]
    assert [list(row.values()) for row in rows(section(body, "config"))] == [
        ["run.replicas", "8", "32"],
        ["model.hidden", "\u2013", "[4]"],
    ]
    assert section(body, "accuracy-by-replica-count") is None  # They are different models.


def test_repeats_of_one_seed_are_not_averaged(report, tmp_path):
    body = report(write_run(tmp_path / "x/run"), write_run(tmp_path / "y/run"))
    assert [row["Run"] for row in rows(section(body, "summary"))] == ["x/run", "y/run"]


def test_many_settings_are_divided_so_that_no_colour_repeats(report, tmp_path):
    scores = {("mean", n, rate): [0.5] for n in (1, 8) for rate in range(1, 11)}
    scores[("adasum", 8, 1)] = [0.5]
    body = report(write_comparison(tmp_path / "sweep", scores, finished=False, sent=0))
    legends = section(body, "training").findall(".//div[@class='legend']")
    colours = [[button.find(".//use").get("fill") for button in legend] for legend in legends]
    assert colours[0] == colours[2]  # The same rates of the mean, at both counts.
    assert sum(len(set(panel)) for panel in colours) == sum(map(len, colours)) == 21


@pytest.mark.parametrize(
    ("name", "content", "arguments", "message"),
    [
        ("run0/summary.json", '{"format": 2}', ["sweep"], "has format 2, but"),
        ("run0/config.toml", "format = 3", ["sweep"], "has format 3, but"),
        ("compare.json", '{"format": 2}', ["sweep"], "upgrade fnpar"),
        ("compare.json", '{"runs": [', ["sweep"], "compare.json is damaged"),
        ("compare.json", '{"runs": [{"folder": "../x"}]}', ["sweep"], 'no valid "folder"'),
        (None, None, ["."], "For the runs in it, give ./*/"),
        (None, None, ["nowhere"], "does not exist"),
        (None, None, ["sweep", "--out", "sweep/compare.json"], "ends in .html"),
    ],
)
def test_a_mistake_is_named_and_keeps_the_last_page(cli, name, content, arguments, message):
    sweep = write_comparison(Path("sweep"), {("mean", 1, 0.1): [0.5]})
    if name:
        (sweep / name).write_text(content)
    Path("report.html").write_text("earlier")
    code, _, error = cli("report", *arguments)
    assert code == 2
    assert message in error
    assert Path("report.html").read_text() == "earlier"


VALUES = st.none() | st.floats() | st.integers() | st.sampled_from([0, 1, 10**400, "x", [1], {}])
FIELDS = st.fixed_dictionaries(
    dict.fromkeys(["loss", "seconds", "examples", "noise_scale", "skipped", "outliers"], VALUES)
    | dict.fromkeys(["eval", "orthogonality"], st.fixed_dictionaries({"accuracy": VALUES}))
)


@pytest.mark.parametrize("examples", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_any_numbers_make_a_sound_page(tmp_path_factory, examples):
    @settings(max_examples=examples)
    @given(st.lists(FIELDS, max_size=4))
    def check(records):
        run = tmp_path_factory.mktemp("run")
        write_lines(run / "metrics.jsonl", [x | {"step": i} for i, x in enumerate(records)])
        body = parse(render(read_runs([run])))
        for element in body.iter():
            places = "".join(element.get(name, "") for name in "dxy")
            assert "nan" not in places
            assert "inf" not in places
        for chart in body.iterfind(".//svg[@role='img']"):
            assert len(ticks(chart, "y")) >= 2

    check()


def test_a_single_replicas_orthogonality_is_left_out(report):
    for replicas in (1, 8):
        write_run(
            Path(f"r{replicas}"), replicas=replicas, fields=lambda _: {"orthogonality": {"w": 1}}
        )
    maps = section(report("r1", "r8"), "orthogonality").iter("summary")
    assert [text(title) for title in maps] == ["8 replicas 1 layer"]


def test_steps_of_different_sizes_are_drawn_by_examples(report):
    write_run(Path("small"), replicas=1, fields=lambda step: {"examples": 10 * step})
    write_run(Path("large"))
    for runs, axis in [(["large"], "Step"), (["small", "large"], "Examples")]:
        labels = {text(label) for label in section(report(*runs), "throughput").iter("text")}
        assert labels & {"Step", "Examples"} == {axis}
        assert f'id="by-{axis.lower()}" checked' in Path("report.html").read_text()


def test_the_summary_gives_the_best_checkpoints_score_too(report):
    run = write_run(Path("run"), fields=lambda step: {"eval": {"loss": 0.1 * step}})
    summary = json.loads((run / "summary.json").read_text()) | {"best_step": 2}
    (run / "summary.json").write_text(json.dumps(summary))
    (row,) = rows(section(report(run), "summary"))
    assert row["Validation loss"] == "0.25 kept: 0.2 at step 2"


def test_runs_with_little_in_common_go_by_their_folders(report):
    for name in ("churn", "houses"):
        write_run(Path(name), model=dict.fromkeys(("label", "path", "ignore"), name * 3))
    body = report("churn", "houses")
    assert [row["Run"] for row in rows(section(body, "summary"))] == ["churn", "houses"]
    assert "churnchurn" not in text(section(body, "training"))


def test_a_batch_that_grows_is_drawn_and_sends_less(tmp_path, report):
    folder = write_run(tmp_path / "one", fields=lambda step: {"batch_size": 100 * (1 + (step > 2))})
    start, finish = (folder / "events.jsonl").read_text().splitlines(keepends=True)
    growth = '{"event": "growth", "step": 2, "bytes_per_step": 500}\n'
    (folder / "events.jsonl").write_text(start + growth + finish)
    body = report(folder)
    assert rows(section(body, "summary"))[0]["Sent per device"] == "3 kB"
    assert "one: 200" in text(section(body, "batch-size"))
