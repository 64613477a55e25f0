"""The report: one HTML page with its charts inside, and no script."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple

import jinja2
import polars as pl
import vl_convert

from polars_poisson.model import summary
from polars_poisson.report.theme import Chart

_MOST_ROWS, _MOST_FOLDED_ROWS, _MOST_COLUMNS = 200, 8_000, 30


class Folded(NamedTuple):
    """A long table, which opens on a click and is not printed until then."""

    title: str
    table: pl.DataFrame


Part = str | pl.DataFrame | Folded | Chart


@dataclass(frozen=True)
class Section:
    """`findings` are the sentences that it adds to the top of the page."""

    title: str
    parts: Sequence[Part] = ()
    level: int = 3
    findings: Sequence[str] = ()


def _table(frame: pl.DataFrame, most_rows: int) -> dict[str, Any]:
    shown = frame[:most_rows, :_MOST_COLUMNS]
    cut = (
        f"Showing {shown.height:,} of {frame.height:,} rows and "
        f"{shown.width} of {frame.width:,} columns."
    )
    return {
        "header": shown.columns,
        "numeric": [dtype.is_numeric() for dtype in shown.dtypes],
        "rows": summary.cells(shown),
        "cut": cut * (shown.shape != frame.shape),
    }


def _rendered(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    if isinstance(part, pl.DataFrame):
        return _table(part, _MOST_ROWS)
    if isinstance(part, Folded):
        return _table(part.table, _MOST_FOLDED_ROWS) | {"folded": part.title}
    spec = part.to_dict(validate=False)
    svg = vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])
    return {
        "image": base64.b64encode(svg.encode()).decode(),
        "alt": spec.get("title", {}).get("text", "Residuals"),
    }


def render(title: str, sections: Sequence[Section]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("polars_poisson.report", "."), autoescape=True
    )
    shown = [
        (section, list(map(_rendered, section.parts)))
        for section in sections
        if section.parts or section.level == 2
    ]
    findings = [line for section in sections for line in section.findings]
    return templates.get_template("page.html").render(
        title=title, findings=findings, sections=shown, version=version("polars_poisson")
    )


def without_empty_columns(frame: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([series for series in frame if series.count()])
