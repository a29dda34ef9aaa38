import base64
import re

import pandas as pd
import pytest

from torchrl_suft.experiments.config.settings import resolve_settings
from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.report import figures, write_report
from torchrl_suft.experiments.report.run_directories import load_run_directories
from torchrl_suft.experiments.report.sweeps import find_sweeps
from torchrl_suft.experiments.storage.run import Run

LOW, MIDDLE, HIGH = (list(range(start, start + 5)) for start in (10, 15, 20))


@pytest.fixture
def plots(monkeypatch):
    """Collects the figures instead of encoding them, which is slow."""
    collected = []
    monkeypatch.setattr(figures, "_encode_png", lambda figure: collected.append(figure) or b"")
    return collected


def write_runs(root, scores, env="CartPole-v1", agent="dqn-no-target", **overrides):
    """Writes one finished run for each score."""
    settings = resolve_settings(agent, env, "atari" if "ALE" in env else "other", **overrides)
    runs = [Run.from_root(root, settings, seed) for seed in range(len(scores))]
    for run, score in zip(runs, scores, strict=True):
        run.create("cpu")
        run.truncate_logs(None)
        run.append("episodes.csv", [(100, score - 1), (settings.steps, score + 1)])
        run.append("losses.csv", [(100, 1.0, 0.25), (settings.steps, 1.0, 0.5)])
        run.finish(settings.steps, diverged=False)
    return runs


def get_verdicts(text):
    return re.findall("Verdict on .*", text)


@pytest.mark.parametrize(
    ("suft", "baseline", "expected"),
    [
        # Two of the 252 permutations separate the arms.
        (HIGH, LOW, "SUFT helps. Median score 22.0 against 12.0, p = 0.0079, threshold 0.05."),
        (LOW, HIGH, "SUFT hurts"),
        ([0.54] * 4 + [0.53], [0.46] * 4 + [0.47], "SUFT helps. Median score 0.54 against 0.46"),
        ([11, 12, 13, 14, 15], LOW, "inconclusive. Median"),
        ([10] * 5, [9] * 5, "inconclusive. Each arm has the same score on every seed"),
        (
            HIGH[:4],
            LOW,
            "inconclusive. It takes 5 seeds per arm at threshold 0.05, and one arm has",
        ),
        (HIGH[:1], LOW[:1], "inconclusive. It takes"),
    ],
)
def test_verdicts(tmp_path, plots, suft, baseline, expected):
    write_runs(tmp_path, suft)
    write_runs(tmp_path, baseline, suft_coeff=0)
    assert f"against baseline: {expected}" in write_report(tmp_path)
    assert expected in (tmp_path / "report.html").read_text().replace("</b><br>", " ")


def test_all_studies_share_one_threshold(tmp_path, plots):
    write_runs(tmp_path, LOW, suft_coeff=0)
    write_runs(tmp_path, [score + 3.5 for score in LOW])  # p is between 0.0125 and 0.05
    assert "SUFT helps" in write_report(tmp_path)
    for coeff in (0, 1, 2, 3):
        write_runs(tmp_path, LOW, "Acrobot-v1", "ppo", suft_coeff=coeff)
    text = write_report(tmp_path)
    assert "SUFT helps" not in text
    assert text.count("threshold 0.013.") == 4


def test_verdict_on_several_envs_names_them(tmp_path, plots):
    for env, scores in {"A-v0": range(20, 26), "B-v0": range(6), "C-v0": [99]}.items():
        write_runs(tmp_path, scores, env)
        write_runs(tmp_path, range(10, 16), env, suft_coeff=0)
        write_runs(tmp_path / "gamma", [1], env, gamma=0.5)
    text = write_report(tmp_path)
    assert get_verdicts(text) == [
        "Verdict on SUFT λ=1 against baseline: inconclusive overall. p = 1, threshold 0.017. "
        "Better on A-v0. Worse on B-v0. Not tested on C-v0."
    ]
    assert re.findall(r"(.)-v0 +0.99 .*([▲▼])", text) == [("A", "▲"), ("B", "▼")]


def test_protocols_are_never_pooled(tmp_path, plots):
    write_runs(tmp_path / "a", HIGH, "ALE/Boxing-v5")
    write_runs(tmp_path / "b", LOW, "ALE/Boxing-v5", suft_coeff=0, protocol="standard")
    text = write_report(tmp_path)
    assert "Verdict" not in text
    assert "== dqn-no-target on ALE/Boxing-v5, protocol standard ==" in text
    assert "-29.9" not in text


def test_env_derived_settings_split_a_study_only_if_they_differ_on_one_env(tmp_path):
    write_runs(tmp_path, [1], "Vector-v0")
    write_runs(tmp_path, [1], "Image-v0", encoder="cnn")
    assert len(load_run_directories(tmp_path).studies) == 1
    write_runs(tmp_path / "mlp", [1], "Image-v0")
    assert len(load_run_directories(tmp_path).studies) == 2


def test_several_games(tmp_path):
    for game in ("ALE/Boxing-v5", "ALE/Enduro-v5", "ALE/Pong-v5", "ALE/Tennis-v5"):
        write_runs(tmp_path, HIGH, game)
        write_runs(tmp_path, LOW, game, suft_coeff=0)
        write_runs(tmp_path / "large", LOW, game, suft_coeff=0, buffer_size=100_000)
    text = write_report(tmp_path)
    assert re.search(r"ALE/Boxing-v5 +SUFT λ=1 +5 +22.0 +20.0 to 24.0 +17.4 ", text)
    ratios = [(22 - random) / (12 - random) for random in (-1.5, 0.0, -20.7, -23.8)]
    assert f"{25 * sum(ratios):.1f} on 4 of 4 envs" in text
    assert "against baseline with a 100K buffer: SUFT helps overall" in text
    assert "threshold 0.005." in text  # two comparisons, each on four games and overall
    assert "on the 4 games that all arms have" in text
    page = (tmp_path / "report.html").read_text()
    embedded = {base64.b64decode(data) for data in re.findall(r'png;base64,(.*?)"', page)}
    assert embedded == {path.read_bytes() for path in (tmp_path / "figures").iterdir()}
    assert len(embedded) == page.count("src=") == 4


def test_controls_are_arms_and_csv_gives_the_same_verdicts(tmp_path, plots):
    arms = {
        "baseline": (10, {"suft_coeff": 0}),
        "SUFT λ=1": (30, {}),
        "LayerNorm": (20, {"suft_coeff": 0, "layer_norm": True}),
        "half learning rate": (0, {"suft_coeff": 0, "learning_rate": 5e-4}),
        "target network": (40, {"suft_coeff": 0, "agent": "dqn"}),
    }
    rows = []
    for name, (start, overrides) in arms.items():
        for env in ("CartPole-v1", "Acrobot-v1"):
            for run in write_runs(tmp_path / name, range(start, start + 6), env, **overrides):
                rows += [(env, name, run.seed, *row) for row in run.read_log("episodes.csv")]
    text = write_report(tmp_path)
    assert re.findall("== (.*) ==", text) == ["dqn-no-target on Acrobot-v1 and CartPole-v1"]
    assert [re.match("Verdict on (.*?) overall", line)[1] for line in get_verdicts(text)] == [
        "SUFT λ=1 against baseline: SUFT helps",
        "SUFT λ=1 against the best control (target network): worse",
        "LayerNorm against baseline: better",
        "half learning rate against baseline: worse",
        "target network against baseline: better",
    ]
    assert f"threshold {0.05 / (7 * 3):.2g}." in text
    path = tmp_path / "exported.csv"
    pd.DataFrame(rows, columns=["env", "arm", "seed", "step", "return"]).to_csv(path)
    assert get_verdicts(write_report(path)) == get_verdicts(text)


def test_sweep_plots_each_arm_against_the_setting(tmp_path, plots):
    for buffer_size, scores in {500: LOW, 4000: HIGH, 10_000: MIDDLE}.items():
        for env, sign in {"Acrobot-v1": -1, "CartPole-v1": 1}.items():
            root = tmp_path / str(buffer_size)
            write_runs(root, [sign * scores[2]], env, buffer_size=buffer_size)
            write_runs(root, [sign], env, buffer_size=buffer_size, suft_coeff=0)
    text = write_report(tmp_path)
    assert "CartPole-v1, buffer_size 4000 ==" in text  # the default is named too
    assert re.search(r"CartPole-v1 +10000 +1.0 +17.0", text)
    (figure,) = (figure for figure in plots if figure.axes[0].get_xlabel() == "buffer_size")
    for axes, sign in zip(figure.axes, (-1, 1), strict=True):
        assert [label.get_text() for label in axes.get_xticklabels()] == ["500", "4000", "10000"]
        assert [list(sign * line.get_ydata()) for line in axes.lines] == [[1] * 3, [12, 22, 17]]


def test_grid_has_one_sweep_for_each_row_and_column(tmp_path):
    for steps in (40_000, 80_000):  # also changes exploration_steps
        for gamma in (0.9, 0.99):
            write_runs(tmp_path / f"{steps}-{gamma}", [1], steps=steps, gamma=gamma)
    sweeps = find_sweeps(load_run_directories(tmp_path).studies)
    assert [sweep.values for sweep in sweeps] == [[0.9, 0.99]] * 2 + [[40_000, 80_000]] * 2


def test_only_outdated_figures_are_removed(tmp_path, plots):
    write_runs(tmp_path, LOW)
    write_report(tmp_path)
    (tmp_path / "figures" / "1-mine-learning-curves.png").write_bytes(b"the user's")
    write_runs(tmp_path, LOW, "Acrobot-v1")
    write_report(tmp_path)
    assert {path.name for path in tmp_path.glob("figures/*curves.png")} == {
        "1-dqn-no-target_on_Acrobot-v1_and_CartPole-v1-learning-curves.png",
        "1-mine-learning-curves.png",
    }


def test_users_page_is_not_overwritten(tmp_path):
    write_runs(tmp_path, [1])
    (tmp_path / "report.html").write_text("notes")
    with pytest.raises(UsageError, match="is not a suft report"):
        write_report(tmp_path)
    assert (tmp_path / "report.html").read_text() == "notes"


@pytest.mark.parametrize("name", ["config.json", "summary.json", "episodes.csv", "losses.csv"])
def test_damaged_files_are_listed(tmp_path, plots, name):
    write_runs(tmp_path, LOW, suft_coeff=0)
    paths = [run.directory / name for run in write_runs(tmp_path, HIGH * 3)]
    original = paths[0].read_bytes()
    contents = [b"", original[:-9], bytes(range(256)), b"\0" * 99, b"[]", b"null", b"a,b\n1\n2\n"]
    contents.append(b'{"status": "finished", "score": NaN, "steps": 1, "episodes": 2}')
    contents.append(b"step,return\n1,inf\n2,0\n")
    for path, content in zip(paths, contents, strict=False):
        path.write_bytes(content)
    paths[len(contents)].unlink()
    for directory in [tmp_path, *filter(lambda path: path.is_dir(), tmp_path.rglob("*"))]:
        (directory / ".DS_Store").write_bytes(b"\0\xff")
    text = write_report(tmp_path)
    assert re.findall(r"seed-(\d+) ", text) == list("0123456789")
    assert re.search(rf"SUFT λ=1 +{5 if name.endswith('json') else 15} ", text)
    assert "SUFT helps" in text


def test_problems_are_listed_and_text_is_escaped(tmp_path):
    env = "<script>$x_$-v0"
    write_runs(tmp_path, LOW, env, suft_coeff=0)
    diverged, failed, unfinished, *_ = write_runs(tmp_path, HIGH + HIGH, env)
    write_runs(tmp_path / "copy", [99], env, suft_coeff=0)
    diverged.finish(200, diverged=True)
    for run in (failed, unfinished):
        (run.directory / "summary.json").unlink()
    failed.fail("Traceback\nValueError: <b>bad</b>\x1b[2J")
    text = write_report(tmp_path)
    for problem in (
        "diverged at step 200",
        r"failed, left out: ValueError: <b>bad</b>\x1b[2J",
        "unfinished",
        "repeats",
    ):
        assert problem in text
    assert re.search(r"SUFT λ=1 +8 ", text)
    page = (tmp_path / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;b&gt;bad" in page
