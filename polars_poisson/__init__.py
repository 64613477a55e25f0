"""Poisson regression, rates and contingency tables for Polars.

Importing the package registers `df.poisson`, `df.xtab` and `pl.col(...).poisson`. The names in
`__init__.pyi` load on first use, so that the import itself is quick.
"""

import lazy_loader

from polars_poisson import namespaces  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
