"""Charts that need no fit. They need the extra `report`."""

from polars_poisson.tables.charts import boxplot, distribution, mosaic, pmf

__all__ = ["boxplot", "distribution", "mosaic", "pmf"]
