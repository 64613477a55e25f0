"""Charts and the HTML page."""

from importlib.util import find_spec

from polars_poisson.core.errors import UsageError

if not all(map(find_spec, ("altair", "jinja2", "vl_convert"))):
    raise UsageError("Charts and reports need the package's extra `report`.")
