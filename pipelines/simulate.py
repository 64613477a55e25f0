"""Make the simulated cohort and claims in `data/`."""

from pathlib import Path

import numpy as np
import polars as pl

import polars_poisson as pp

DATA = Path(__file__).parent / "data"


def cohort(people=4_000):
    """Mortality doubles every eight years of age, and smoking doubles it too."""
    rng = np.random.default_rng(1)
    entry, age = rng.uniform(30, 35, people), rng.uniform(40, 70, people)  # Years since 1970.
    smoker, slope = rng.random(people) < 0.35, np.log(2) / 8
    hazard = 0.002 * np.exp(slope * (age - 40)) * np.where(smoker, 2, 1)
    death = entry + np.log1p(slope * rng.exponential(size=people) / hazard) / slope
    times = {"birth": entry - age, "entry": entry, "exit": np.minimum(death, 45)}
    dates = {
        name: pl.Series((365.25 * years).astype("int32")).cast(pl.Date)
        for name, years in times.items()
    }
    return pl.DataFrame({**dates, "smoker": smoker, "died": death < 45})


def claims(year, policies=10_000):
    """Young drivers claim most, and the effect of age flattens out."""
    rng = np.random.default_rng(year)
    regions, vehicles = (
        {"city": 0.4, "coast": 0.1, "rural": -0.2, "town": 0.0},
        {"small": 0.0, "sport": 0.6, "van": 0.2},
    )
    frame = pl.DataFrame(
        {
            "age": rng.integers(18, 85, policies),
            "region": rng.choice(list(regions), policies, p=[0.25, 0.15, 0.2, 0.4]),
            "vehicle": rng.choice(list(vehicles), policies, p=[0.7, 0.1, 0.2]),
            "days": np.minimum(rng.integers(1, 900, policies), 365),
        }
    )
    effects = pl.col("region").replace_strict(regions, return_dtype=float) + pl.col(
        "vehicle"
    ).replace_strict(vehicles, return_dtype=float)
    mean = (effects - 2.4 + 1.2 * ((18 - pl.col("age")) / 12).exp()).exp() * pl.col("days") / 365.25
    return frame.with_columns(claims=pp.sample(mean, seed=year + 100))


if __name__ == "__main__":
    cohort().write_parquet(DATA / "cohort.parquet")
    for year in (2023, 2024, 2025):
        claims(year).write_parquet(DATA / f"claims/year={year}/policies.parquet", mkdir=True)
