"""The models that a job loads, fitted to its input and its [columns]."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from polars_poisson.api.fit import Fit, as_fit
from polars_poisson.api.fitting import load
from polars_poisson.core.errors import UsageError
from polars_poisson.data.reader import EVERY_ROLE, needed_columns
from polars_poisson.io.faults import reading
from polars_poisson.io.storage import FilePath, StorageOptions, as_location, storage_of


def load_model(path: FilePath, storage: StorageOptions = None) -> Fit:
    """From a model.json, or the folder that holds one."""
    location = as_location(path)
    with reading(path):
        is_folder = storage_of(location, storage).is_folder(location)
    file = f"{location.rstrip('/')}/model.json" if is_folder else location
    return load(file, storage_options=storage)


def inputs_of(fit: Fit) -> list[str]:
    """The columns that it may read, be they its input or ready made."""
    needed = [*fit.by, *needed_columns(fit.model.spec, EVERY_ROLE)]
    return [*fit.model.recipe.inputs(needed), *needed]


def spelling_of(fits: Mapping[str, Fit]) -> dict[str, Any]:
    """The reading options that decide the labels of levels."""
    readings = [fit.model.recipe.reading for fit in fits.values()]
    found = {key: value for own in readings for key, value in own.items() if key == "case"}
    if text := [name for own in readings for name in own.get("text", ())]:
        found["text"] = list(dict.fromkeys(text))
    return found


def after_columns(fit: Fit, columns: Mapping[str, str]) -> Fit:
    """The model for rows in which a job has made these already. None may be made twice."""
    recipe = fit.model.recipe
    for name in recipe.columns.keys() & columns.keys():
        if recipe.columns[name].split() != columns[name].split():
            raise UsageError(
                f"The model makes {name!r} as {recipe.columns[name]}, and this job as "
                f"{columns[name]}. Leave it out of [columns]."
            )
    left = {name: text for name, text in recipe.columns.items() if name not in columns}
    return as_fit(fit.model.with_recipe(replace(recipe, columns=left)))
