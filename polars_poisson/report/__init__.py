"""Charts, tables for papers, and the HTML page."""

from importlib.util import find_spec

from polars_poisson.core.errors import UsageError

if not all(map(find_spec, ("altair", "docx", "great_tables", "jinja2", "vl_convert"))):
    raise UsageError("Charts, reports and tables of models need the package's extra `report`.")
