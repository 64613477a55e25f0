"""Record scikit-learn's scores of a hold-out prediction in tests/fixtures/sklearn_scores.json."""

import json
from pathlib import Path

import polars as pl
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import d2_tweedie_score, mean_poisson_deviance

fixtures = Path(__file__).parents[1] / "fixtures"
rows = pl.read_csv(fixtures / "simulated.csv")
x, y, w = (rows[names].to_numpy() for names in (["x", "z"], "y", "w"))
model = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(
    x[:160], y[:160], w[:160]
)
held_out = {"y_true": y[160:], "y_pred": model.predict(x[160:]), "sample_weight": w[160:]}
scores = {
    "mean_deviance": mean_poisson_deviance(**held_out),
    "d2": d2_tweedie_score(**held_out, power=1),
}
(fixtures / "sklearn_scores.json").write_text(json.dumps(scores) + "\n")
