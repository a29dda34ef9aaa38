import csv
import re

import numpy as np
import pytest
import records
import render
import render_auto
from run_helpers import make_runs

from torchrl_suft.experiments.envs.spec import make_settings
from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.storage.run import Run


def write_run(root, returns):
    """A run of 1,000 steps whose episodes end every 250."""
    run = Run.from_root(root, make_settings("dqn", "CartPole-v1", steps=1000), 4)
    run.create("cpu")
    run.truncate_logs(None)
    run.append("episodes.csv", zip((250, 500, 750), returns, strict=True))
    run.append("losses.csv", [(100, np.nan, np.nan), (200, 1.0, 2.0), (1000, 1.0, 10.0)])
    run.finish(1000, diverged=False)
    return run


def test_add_runs_downsamples_curves(tmp_path):
    run = write_run(tmp_path / "runs", [10.0, 20.0, 60.0])
    records.add_runs(tmp_path / "runs", tmp_path)
    ((key, record),) = records.load_records(tmp_path).items()
    assert (key.run.settings, key.seed, record.score) == (run.settings, 4, 30)
    np.testing.assert_equal(record.curves["return"][[23, 24, 49, 99]], [np.nan, 10, 15, 30])
    np.testing.assert_equal(record.curves["suft_term"][[18, 19, 59]], [np.nan, 2, 6])


@pytest.mark.parametrize("message", ["is recorded", "--target-every", "no score"])
def test_rejected_directory_leaves_records_unchanged(tmp_path, message):
    write_run(tmp_path / "first", [10.0, 20.0, 60.0])
    records.add_runs(tmp_path / "first", tmp_path)
    before = (tmp_path / "scores.csv").read_text()
    if message == "is recorded":
        write_run(tmp_path / "second", [10.0, 20.0, 90.0])
    else:
        make_runs(
            tmp_path / "second", "dqn-no-target" if "score" in message else "dqn", "CartPole-v1"
        )
    with pytest.raises(UsageError, match=message):
        records.add_runs(tmp_path / "second", tmp_path)
    assert (tmp_path / "scores.csv").read_text() == before


def test_page_tables_match_the_records():
    page = render.PAGE.read_text("utf-8")
    assert render.Page().render_text() == page
    assert sum(path.stat().st_size for path in records.RESULTS_DIRECTORY.rglob("*.csv")) < 2e6


def test_table_cell_matches_the_csv():
    rows = list(csv.DictReader((records.RESULTS_DIRECTORY / "scores.csv").read_text().splitlines()))
    setting = ["Acrobot-v1", "dqn", "40000", "4000", "float32"]
    baseline, suft = (
        np.sort(
            [float(row["score"]) for row in rows if list(row.values())[:6] == [*setting, coeff]]
        )
        for coeff in ("0.0", "1.0")
    )
    line = re.search(r"\| Acrobot \| dqn \| 4,000 \|.*", render.PAGE.read_text("utf-8"))[0]
    cells = line.replace("−", "-").split(" | ")
    assert cells[3] == f"{baseline[5]:.0f}"
    assert cells[5].startswith(f"*{suft[5]:.0f}* ({suft.mean() - baseline.mean():+.0f} ± ")


def test_auto_tables_match_the_records():
    page = render.PAGE.read_text("utf-8")
    tuning, held_out = render_auto.load_settings()
    assert render_auto.render_text(tuning, held_out) == page
    seed_counts = [{len(runs) for runs in setting.arms.values()} for setting in held_out]
    assert seed_counts == [{3}, {3}, {10}, {10}, {10}, {3}, {10}, {10}]
    assert {len(runs) for setting in tuning for runs in setting.arms.values()} == {10}


def test_interval_of_one_setting_equals_the_scaled_welch_interval():
    scores = {"baseline": [0, 1, 5], "paper's λ": [2, 4, 6], "auto": [3, 7, 10, 8]}
    arms = {arm: [records.Record("finished", score, {}) for score in scores[arm]] for arm in scores}
    row = render_auto.make_overall_row([render_auto.Setting(None, arms)], "paper's λ", "one")
    _, half_width = render.compute_welch_interval(scores["auto"], scores["paper's λ"])
    assert row["Difference in mean scaled score"].startswith("+0.300 (")
    assert row["Welch's interval"] == f"± {half_width / 10:.3f}"
