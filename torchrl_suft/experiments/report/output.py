"""Writes the page and the figures, and formats the same content for a terminal."""

import base64
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from tabulate import tabulate

from torchrl_suft.experiments.errors import UsageError
from torchrl_suft.experiments.formatting import format_text
from torchrl_suft.experiments.report import figures, tables
from torchrl_suft.experiments.report.comparisons import ERROR_RATE, ComparisonFamily, build_family
from torchrl_suft.experiments.report.model import Results, Study
from torchrl_suft.experiments.report.sweeps import find_sweeps, sort_studies
from torchrl_suft.experiments.report.verdicts import Verdict, make_verdict
from torchrl_suft.experiments.storage.files import make_slug, write_file_atomically

PAGE_MARKER = "<title>SUFT report</title>"
MAX_SLUG_LENGTH = 50  # at most 200 bytes, and file names may have 255


@dataclass
class Section:
    title: str
    tables: list[tables.Table]
    images: dict[str, bytes]  # by file stem
    verdicts: list[Verdict] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)


def write_results(results: Results, page_path: Path, figure_directory: Path) -> str:
    """Returns the text for a terminal."""
    previous_page = page_path.read_text("utf-8", "replace") if page_path.exists() else ""
    if previous_page and PAGE_MARKER not in previous_page:
        raise UsageError(f"{page_path} is not a suft report. Move it, and repeat the command.")
    studies = sort_studies(results.studies)
    family = build_family(studies)
    sweeps, sections = _build_sections(studies, family)
    overviews = [tables.make_atari_table(studies), tables.make_problem_table(results.problems)]
    overviews = [table for table in overviews if table.rows]

    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    page = environment.from_string((files(__package__) / "page.html").read_text("utf-8")).render(
        sweeps=sweeps, sections=sections, overviews=overviews, note=_format_threshold_note(family)
    )
    images = {stem: png for section in sweeps + sections for stem, png in section.images.items()}
    _write_figures(figure_directory, images, previous_page)
    write_file_atomically(page_path, page)

    paragraphs = []
    for section in sections + sweeps:
        paragraphs += [f"== {section.title} ==", *map(_format_table, section.tables)]
        paragraphs += [f"{verdict.headline} {verdict.evidence}" for verdict in section.verdicts]
    paragraphs += map(_format_table, overviews)
    return "\n\n".join([*paragraphs, f"Report: {page_path}\nFigures: {figure_directory}"])


def _build_sections(
    studies: list[Study], family: ComparisonFamily
) -> tuple[list[Section], list[Section]]:
    """Returns the sections of the sweeps, and those of the studies."""
    styles = figures.assign_styles(studies)
    sweeps = find_sweeps(studies)
    sweep_sections = [
        Section(
            format_text(sweep.title),
            [tables.make_sweep_table(sweep, family)],
            {f"sweep-{number}-{sweep.setting}": figures.render_sweep_figure(sweep, styles)},
        )
        for number, sweep in enumerate(sweeps, 1)
    ]
    sections = []
    for number, study in enumerate(studies, 1):
        comparisons = family.comparisons[study]
        prefix = f"{number}-{make_slug(study.name)[:MAX_SLUG_LENGTH]}"
        images = figures.render_study_figures(study, comparisons, styles)
        makers = tables.make_score_table, tables.make_aggregate_table
        swept = {sweep.setting for sweep in sweeps if study in sweep.studies}
        sections.append(
            Section(
                format_text(study.format_title(study.changed_settings.keys() | swept)),
                [table for make_table in makers if (table := make_table(study, family)).rows],
                {f"{prefix}-{name}": png for name, png in images.items()},
                [make_verdict(comparison, family) for comparison in comparisons],
                study.settings,
            )
        )
    return sweep_sections, sections


def _format_threshold_note(family: ComparisonFamily) -> str:
    count = family.test_count
    division = f", which is {ERROR_RATE} divided by this report's {count} tests" * (count > 1)
    return (
        f"A verdict needs p below {family.threshold:.2g}{division}. "
        f"With identical arms, at most {ERROR_RATE:.0%} of reports give any verdict."
    )


def _write_figures(directory: Path, images: dict[str, bytes], previous_page: str) -> None:
    """Removes only the outdated figures of ``previous_page``; other files are the user's."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.glob("*.png"):
        if path.stem not in images and f'<img alt="{path.stem}"' in previous_page:
            path.unlink(missing_ok=True)
    for stem, png in images.items():
        write_file_atomically(directory / f"{stem}.png", png)


def _format_table(table: tables.Table) -> str:
    return f"{table.title}\n{tabulate(table.rows, table.header, disable_numparse=True)}"
