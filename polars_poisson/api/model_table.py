"""`model_table`: models side by side, for a paper."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import polars as pl

from polars_poisson.api.fit import Fit
from polars_poisson.core.columns import Names, as_names
from polars_poisson.core.errors import FitError, UsageError
from polars_poisson.io.storage import FilePath, StorageOptions
from polars_poisson.io.writing import check_suffix, replacing, written
from polars_poisson.model.model import Model
from polars_poisson.model.summary import Summary
from polars_poisson.report.documents import WRITERS, Document
from polars_poisson.report.sentences import COUNT_PART
from polars_poisson.report.side_by_side import Style, side_by_side

_MOST_COLUMNS = 24


class ModelTable:
    """What `model_table` gives. It prints as text, and shows in a notebook."""

    def __init__(self, document: Document) -> None:
        self._document = document

    @property
    def frame(self) -> pl.DataFrame:
        """The table as text: `variable`, `level`, and a column for each model."""
        return self._document.frame

    def write(self, path: FilePath, *, storage_options: StorageOptions = None) -> Path | str:
        """Write a .html, .tex, .md, .docx, .xlsx or .csv file."""
        writer = WRITERS[check_suffix(path, WRITERS)]
        with replacing(path, storage_options) as draft:
            writer(self._document, draft)
        return written(path)

    def __repr__(self) -> str:
        document = self._document
        return Summary([], [document.header, *document.rows], [document.note]).text()

    def _repr_html_(self) -> str:
        return self._document.styled().as_raw_html()


def _columns(fits: Mapping[str, Fit]) -> dict[str, Model]:
    """A fit with `by=` has one for each group."""
    if not fits or not all(isinstance(fit, Fit) for fit in fits.values()):
        raise UsageError("Pass one or more fits by name, as in model_table(crude=a, adjusted=b).")
    if (count := sum(fit.model.n_groups for fit in fits.values())) > _MOST_COLUMNS:
        raise FitError(
            f"A table takes {_MOST_COLUMNS} models, and there are {count:,}. "
            "Pick groups with .group(key), or use tidy()."
        )
    models: dict[str, Model] = {}
    for name, fit in fits.items():
        if not fit.by:
            models[name] = fit.model
            continue
        groups = replace(fit.model, origin=None).groups()
        for key, model in zip(fit.model.keys.iter_rows(), groups, strict=True):
            if model:
                models[f"{name}: {', '.join(map(str, key))}"] = model
    return models


def model_table(
    *,
    labels: Mapping[str, str] | None = None,
    terms: Names = (),
    conf_level: float = 0.95,
    digits: int = 2,
    **fits: Fit,
) -> ModelTable:
    """Models side by side: their rate ratios, and below them rows, events, family, errors and AIC.

    It needs the extra `report`.

    Parameters
    ----------
    labels
        Readable names of columns, terms and levels: `{"trt": "Arm", "trt[a]": "Active"}`.
    terms
        Show only the terms that are made of these.
    fits
        Each under the name of its column.

    Examples
    --------
    >>> fit = valve.poisson.fit("Deaths ~ Age", exposure="TimeAtRisk")
    >>> pp.model_table(crude=fit).frame.row(1)
    ('Age', '55+', '3.49 (1.28–9.52)')
    """
    style = Style({} if labels is None else labels, as_names(terms), conf_level, digits)
    note = f"Rate ratios with {100 * conf_level:g}% confidence limits."
    models = _columns(fits)
    if not all(model.spec.family.is_proportional for model in models.values()):
        note += f" {COUNT_PART}"
    return ModelTable(Document(side_by_side(models, style), note))
