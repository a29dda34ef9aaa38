"""Logs that an editor has saved again, and damaged run directories."""

import csv
import io

import pytest

from torchrl_suft.experiments.config.settings import resolve_settings
from torchrl_suft.experiments.errors import DamagedRunError
from torchrl_suft.experiments.storage.run import Run

ROWS = [(12, 12.0), (30, 0.1 + 0.2), (55, -25.0)]
EDITS = {
    "unchanged": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-8 bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank line": lambda text: f"{text}\n".encode(),
}


@pytest.fixture
def run(tmp_path):
    run = Run.from_root(tmp_path, resolve_settings("dqn", "CartPole-v1", "other"), 0)
    run.create("cpu")
    run.truncate_logs(None)
    run.append("episodes.csv", ROWS)
    return run


def get_byte_counts(run):
    return {log: (run.directory / log).stat().st_size for log in run.columns}


@pytest.mark.parametrize("get_sizes", [Run.get_log_sizes, get_byte_counts])
@pytest.mark.parametrize("later_rows", [[], [(70, 15.0)]])
@pytest.mark.parametrize("edit", EDITS)
def test_resaved_log_loses_no_rows(run, edit, later_rows, get_sizes):
    sizes = get_sizes(run)
    run.append("episodes.csv", later_rows)
    for path in run.directory.glob("*.csv"):
        path.write_bytes(EDITS[edit](path.read_text()))
    assert list(map(tuple, run.read_log("episodes.csv"))) == ROWS + later_rows

    run.truncate_logs(sizes)
    run.append("episodes.csv", [(80, 1.5)])
    expected = io.StringIO()
    csv.writer(expected, lineterminator="\n").writerows([("step", "return"), *ROWS, (80, 1.5)])
    assert (run.directory / "episodes.csv").read_bytes() == expected.getvalue().encode()


@pytest.mark.parametrize("partial_row", ["7", "70,", "70,-", "70,1e"])
def test_partly_written_row_is_left_out(run, partial_row):
    with (run.directory / "episodes.csv").open("a") as file:
        file.write(partial_row)
    assert len(run.read_log("episodes.csv")) == len(ROWS)


@pytest.mark.parametrize("get_sizes", [Run.get_log_sizes, get_byte_counts])
@pytest.mark.parametrize("content", [b"", b"step,return\n12,12.0\n", b"\xff\0\x93 binary\n"])
def test_damaged_log_is_rejected_and_kept(run, content, get_sizes):
    sizes, path = get_sizes(run), run.directory / "episodes.csv"
    path.write_bytes(content)
    with pytest.raises(DamagedRunError, match=r"episodes\.csv is damaged"):
        run.truncate_logs(sizes)
    assert path.read_bytes() == content


def test_stray_files_are_not_checkpoints(run):
    directory = run.directory / "checkpoints"
    for name in ("checkpoint-40", "checkpoint-90 copy"):
        (directory / name).mkdir(parents=True)
    for name in (".DS_Store", "checkpoint-90", "checkpoint-90.zip"):
        (directory / name).touch()
    assert run.get_checkpoint_step() == 40


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"status": "finished", "score": "high"}'])
def test_damaged_summary_is_a_status(run, content):
    (run.directory / "summary.json").write_text(content)
    assert run.get_status()["status"] == "damaged"
