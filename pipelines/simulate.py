"""Make the simulated files in `data/`."""

from pathlib import Path

import numpy as np
import polars as pl
import scipy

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


def claims(year, count=10_000):
    """Young drivers claim most, and the effect of age flattens out."""
    rng = np.random.default_rng(year)
    regions, vehicles = (
        {"city": 0.4, "coast": 0.1, "rural": -0.2, "town": 0.0},
        {"small": 0.0, "sport": 0.6, "van": 0.2},
    )
    frame = pl.DataFrame(
        {
            "age": rng.integers(18, 85, count),
            "region": rng.choice(list(regions), count, p=[0.25, 0.15, 0.2, 0.4]),
            "vehicle": rng.choice(list(vehicles), count, p=[0.7, 0.1, 0.2]),
            "days": np.minimum(rng.integers(1, 900, count), 365),
        }
    )
    effects = pl.col("region").replace_strict(regions, return_dtype=float) + pl.col(
        "vehicle"
    ).replace_strict(vehicles, return_dtype=float)
    mean = (effects - 2.4 + 1.2 * ((18 - pl.col("age")) / 12).exp()).exp() * pl.col("days") / 365.25
    return frame.with_columns(claims=pp.sample(mean, seed=year + 100))


def policies(count=20_000):
    """Postcodes and models of car differ, but most have too few claims to say by how much."""
    rng = np.random.default_rng(2)
    age, power = rng.integers(18, 85, count), rng.lognormal(4.4, 0.35, count).round().astype(int)
    postcode = rng.choice(800, count, p=rng.dirichlet(np.full(800, 1.5)))
    make, model, years = (
        rng.integers(12, size=count),
        rng.integers(8, size=count),
        rng.uniform(0.2, 1, count),
    )
    eta = -1.7 + 1.1 * np.exp((18 - age) / 10) + 0.5 * np.tanh((power - 90) / 30)
    eta += rng.normal(0, 0.35, 800)[postcode] + rng.normal(0, 0.2, 12)[make]
    eta += rng.normal(0, 0.2, (12, 8))[make, model]
    labels = {"postcode": ("P", postcode), "make": ("make ", make), "model": ("model ", model)}
    return pl.DataFrame(
        {
            "age": age,
            "power": power,
            "years": years.round(2),
            "year": rng.integers(2022, 2026, count),
        }
        | {name: [f"{stem}{k + 1}" for k in codes] for name, (stem, codes) in labels.items()}
        | {"claims": rng.poisson(years * np.exp(eta))}
    )


def admissions(hospitals=40):
    """Hospitals differ in size and in their patients' ages, and truly by a fifth in mortality."""
    rng = np.random.default_rng(3)
    hospital = np.repeat(np.arange(hospitals), rng.lognormal(5.3, 1, hospitals).astype(int) + 10)
    age = (rng.normal(68, 4, hospitals)[hospital] + rng.normal(0, 12, len(hospital))).clip(18, 100)
    emergency, days = rng.random(len(age)) < 0.4, rng.integers(1, 21, len(age))
    eta = -6.2 + 0.04 * (age - 68) + 0.0006 * (age - 68) ** 2 + 0.8 * emergency
    rate = np.exp(eta + rng.normal(0, 0.2, hospitals)[hospital])
    stay = np.minimum(days, rng.exponential(1 / rate))
    return pl.DataFrame(
        {
            "hospital": [f"H{k + 1:02}" for k in hospital],
            "age": age.astype(int),
            "emergency": emergency,
            "days": np.ceil(stay).astype(int),
            "died": (stay < days).astype(int),
        }
    )


def crashes(months=144):
    """A season, a slow fall, noise that lingers, and a law that cuts crashes by 20% in 2019."""
    rng, month = np.random.default_rng(4), np.arange(months)
    noise = scipy.signal.lfilter([0.07], [1, -0.6], rng.normal(size=months))
    eta = 6.5 - 0.002 * month + 0.15 * np.cos(np.pi * month / 6) + np.log(0.8) * (month >= 84)
    dates = pl.date_range(pl.date(2012, 1, 1), pl.date(2023, 12, 1), "1mo", eager=True)
    days = dates.dt.days_in_month().to_numpy()
    return pl.DataFrame(
        {"month": dates, "days": days, "crashes": rng.poisson(np.exp(eta + noise) * days / 30)}
    )


if __name__ == "__main__":
    cohort().write_parquet(DATA / "cohort.parquet")
    policies().write_parquet(DATA / "policies.parquet")
    admissions().write_parquet(DATA / "admissions.parquet")
    crashes().write_csv(DATA / "crashes.csv")
    for year in (2023, 2024, 2025):
        claims(year).write_parquet(DATA / f"claims/year={year}/policies.parquet", mkdir=True)
