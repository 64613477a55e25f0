"""A model's prediction as one SQL expression."""

from importlib.util import find_spec

from polars_poisson.core.errors import UsageError

if not find_spec("sqlglot"):
    raise UsageError("fit.sql() needs the package's extra `sql`.")
