import numpy as np
import pandas as pd
import pytest
import render
import render_controls
import run_controls
from scipy.stats import norm

from torchrl_suft.experiments.storage.run import Run


def make_results(tmp_path, scores):
    rows = [
        {"env": env, "arm": arm, "score": score}
        for env, arms in scores.items()
        for arm, arm_scores in arms.items()
        for score in arm_scores
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "controls.csv", index=False)
    return render_controls.Results(tmp_path / "controls.csv")


def test_scores_are_normalized_by_each_envs_best_control(tmp_path):
    results = make_results(
        tmp_path,
        {
            "A-v0": {"random": [1], "plain": [2, 4], "target": [4.9, 5.1], "auto": [6.9, 7.1]},
            "B-v0": {"random": [-9], "plain": [-4.1, -3.9], "target": [-8, -6], "auto": [-8, -7.9]},
        },
    )
    np.testing.assert_allclose(results.normalize_scores("B-v0", "target"), [20, 60])
    assert results.estimate_aggregate("auto").value == pytest.approx((150 + 21) / 2)
    assert results.estimate_aggregate("auto", "plain").value == pytest.approx((100 - 79) / 2)
    cells = {
        arm: list(render_controls.make_summary_row(results, arm).values())[2:]
        for arm in ("plain", "target", "auto")
    }
    assert cells == {
        "plain": ["3.0", "**−4.0**"],
        "target": ["**5.0**", "−7.0"],
        "auto": ["7.0 ▲", "−8.0 ▼"],
    }


def test_aggregate_interval_includes_the_noise_of_the_best_control(tmp_path):
    target = 100 + 10 * norm.ppf(np.linspace(0.005, 0.995, 100))
    results = make_results(tmp_path, {"A-v0": {"random": [0], "target": target, "auto": [50] * 9}})
    _, low, high = results.estimate_aggregate("auto")
    margin = 1.96 * target.std() / 10
    assert (low, high) == pytest.approx((5000 / (100 + margin), 5000 / (100 - margin)), abs=0.05)


def test_run_grid_records_each_arm_once(tmp_path):
    arms = ["half learning rate", "target, auto"]
    grid = run_controls.Grid(["CartPole-v1"], arms, range(2), {"steps": 200, "target_every": 20})
    path = tmp_path / "controls.csv"
    for arm_count in (1, 2):
        run_controls.run_grid(grid._replace(arms=arms[:arm_count]), path, tmp_path, 1)
    records = pd.read_csv(path)
    assert records["arm"].tolist() == ["random", *np.repeat(arms, 2)]
    assert 20 < records["score"][0] < 25  # CartPole's random policy lasts about 22 steps
    (directory,) = (
        config.parent
        for config in tmp_path.rglob("seed-1/config.json")
        if Run.read(config.parent).settings.auto
    )
    returns = np.loadtxt(directory / "episodes.csv", delimiter=",", skiprows=1)[:, 1]
    assert records["score"].iloc[-1] == pytest.approx(returns.mean(), rel=1e-5)
    assert records["mean_coeff"].between(0, 1).tolist() == [False, False, False, True, True]


def test_every_planned_run_is_recorded_once():
    records = pd.read_csv(run_controls.RECORDS_PATH).query("arm != 'random'")
    expected = [
        (env, arm, seed)
        for grid in run_controls.GRIDS.values()
        for env in grid.envs
        for arm in grid.arms
        for seed in grid.seeds
    ]
    assert sorted(zip(records.env, records.arm, records.seed, strict=True)) == sorted(expected)
    assert records["score"].notna().all()


def test_tables_match_the_records():
    tables = render_controls.make_tables(render_controls.Results())
    texts = [page.read_text("utf-8") for page in render_controls.PAGES]
    assert [render.fill_tables(text, tables) for text in texts] == texts
    assert all(f"<!-- {name} -->" in "".join(texts) for name in tables)
