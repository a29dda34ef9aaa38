import math
import re

import pandas as pd
import pytest

from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.report import write_report, write_returns_report
from torchrl_suft.experiments.report.returns_csv import read_returns_csv
from torchrl_suft.experiments.report.returns_table import load_returns_table

HEADER = "env,arm,seed,step,return\n"
PLAIN = HEADER + "NA,baseline,1,1000,-1234.5\nNA,007,2,20000,0.25\n"


def make_returns(rows):
    return pd.DataFrame(rows, columns=HEADER.strip().split(","))


def make_two_arms(name):
    arms = {"baseline": 0, name: 10}
    return make_returns(
        [("E", arm, seed, 9, arms[arm] + seed) for arm in arms for seed in range(5)]
    )


def read_content(directory, content):
    path = directory / "returns.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_returns_csv(path)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r").strip(),
        PLAIN.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + PLAIN.replace(",", ";").replace(".", ","),
        "My results,,,,\n\n" + PLAIN + ",,,,\n\n",
        ' Return ,"ENV",x,Step,arm,seed\n-1234.5,NA,"a,\nb",1e3,Baseline ,1.0\n.25,NA,,2E4,007,02',
        HEADER + 'NA,baseline,1,"1,000","-1,234.50"\nNA,007,2,"20,000",0.25',
        HEADER + 'NA,baseline,1,1.000,"−1.234,5"\nNA,007,2,20.000,"0,25"',
        "env;arm;seed;step;return\nNA;baseline;1,0;1\xa0000;-1 234,5\nNA;007;2;20'000;0,25",
    ],
)
def test_spreadsheet_formats_give_the_same_rows(tmp_path, content):
    expected = [["NA", "baseline", "1", 1000, -1234.5], ["NA", "007", "2", 20000, 0.25]]
    assert read_content(tmp_path, content).to_numpy().tolist() == expected


@pytest.mark.parametrize(
    ("cells", "expected"), [("1000,1.234", [1000, 1.234]), ('"1,000",12', [1000, 12])]
)
def test_three_digit_groups_that_are_unambiguous(tmp_path, cells, expected):
    assert read_content(tmp_path, f"{HEADER}E,baseline,0,{cells}").iloc[0, 3:].tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column env, arm, seed, step, return"),
        (HEADER, "no rows"),
        (b"PK\x03\x04\xff\xfe", "Save it as CSV UTF-8"),
        (PLAIN.replace("return", "reward"), "no column return."),
        (PLAIN.replace("return", "return,Return"), "2 columns named return"),
        (PLAIN.replace("baseline", "plain"), "no arm is named baseline"),
        (PLAIN.replace("0.25", "0,25"), "line 3 has 6 fields"),
        (PLAIN.replace(",0.25", ""), "line 3 has 4 fields"),
        (PLAIN.replace("NA,b", '"NA,b'), "line 2 is not CSV"),
        (PLAIN.replace("NA,007", ",007"), "line 3, env is empty"),
        (PLAIN.replace("NA,007", "na,007"), "line 3, env 'na' differs"),
        (PLAIN.replace("007", "baseline."), "line 3, arm 'baseline.' differs"),
        (PLAIN.replace("0.25", "#DIV/0!"), "line 3, return '#DIV/0!' is not a finite number"),
        (PLAIN.replace("0.25", "1e999"), "not a finite number"),
        (PLAIN.replace("0.25", '"0,25"'), "another decimal mark"),
        (PLAIN.replace(",2,", ",1.23457E+11,"), "line 3, seed '1.23457E+11' may have lost digits"),
        (HEADER + 'E,baseline,0,5,"1,234"', "line 2, return '1,234' is ambiguous"),
        ("env;arm;seed;step;return\nE;baseline;0;5;1.234", "return '1.234' is ambiguous"),
    ],
)
def test_invalid_file_raises_one_line(tmp_path, content, message):
    with pytest.raises(UsageError, match=re.escape(message)) as error:
        read_content(tmp_path, content)
    assert "\n" not in str(error.value)


def test_score_is_the_mean_of_the_last_100_episodes_in_any_row_order():
    rows = [("E", "baseline", 0, step, step) for step in range(2, 101)]
    # These two end at the same step, and only one fits into the last 100.
    rows += [("E", "baseline", 0, 1, value) for value in (0, 200)] + [("E", "baseline", 0, 0, 999)]
    for ordered in (rows, rows[::-1]):
        (study,) = load_returns_table(make_returns(ordered)).studies
        assert study.baseline.get_scores("E") == [(sum(range(2, 101)) + 100) / 100]


def test_short_and_non_finite_runs_are_listed():
    rows = [("E", "A", 0, 1000, 1), ("E", "A", 1, 400, 1), ("E", "A", 2, 1000, math.nan)]
    assert load_returns_table(make_returns(rows)).problems == [
        ("E, A, seed 1", "ends at step 400 of 1,000, scored there"),
        ("E, A, seed 2", "a step or a return is not finite, left out"),
    ]


def test_csv_report_is_written_beside_the_file_and_does_not_claim_suft(tmp_path):
    make_two_arms("_<i>$x_$").to_csv(tmp_path / "mine.csv")
    text = write_report(tmp_path / "mine.csv")
    assert "Verdict on _<i>$x_$ against baseline: better. Median score 12.0 against 2.0" in text
    assert "SUFT" not in text
    assert "<i>" not in (tmp_path / "mine.report.html").read_text()
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"mine.csv", "mine.report.html", "mine.figures"}


def test_directory_without_runs_uses_its_returns_csv(tmp_path):
    with pytest.raises(UsageError, match="no runs under"):
        write_report(tmp_path)
    returns = make_two_arms("SUFT λ=auto")
    returns.to_csv(tmp_path / "returns.csv")
    text = write_report(tmp_path)
    assert "SUFT helps" in text
    assert text == write_returns_report(returns, tmp_path)


def test_report_without_returns_lists_the_problems(tmp_path):
    text = write_returns_report(make_returns([]), tmp_path / "new", [("seed 3", "failed: boom")])
    assert re.search("seed 3 +failed: boom", text)
    assert "boom" in (tmp_path / "new" / "report.html").read_text()
