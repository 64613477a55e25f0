"""Charts that need no fit. They need the extra `report`."""

from polars_poisson.report.count_charts import boxplot, distribution, mosaic, pmf

__all__ = ["boxplot", "distribution", "mosaic", "pmf"]
