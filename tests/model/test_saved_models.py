import copy
import json
import random
from contextlib import suppress
from datetime import date

import polars as pl
import pytest

import polars_poisson as pp
from polars_poisson.model.store.saving import checksum
from tests.helpers import FIXTURES, same, simulate

pytestmark = pytest.mark.filterwarnings("ignore::polars_poisson.PoissonWarning")
MODELS = {
    "bases": (
        "y ~ a * ns(x, 3) + poly(g, 2) + cut(h, [3])",
        {"exposure": pl.col("t") / 12, "vcov": "HC3"},
    ),
    "troubled": (
        "I(y * (a != 'r')) ~ a + x + I(2 * x) + I(g + 1e6) + offset(log(t))",
        {"family": "quasipoisson"},
    ),
    "negbin": ("wide ~ a + scale(x)", {"family": "negbin", "weights": "w"}),
    "zip": ("holes ~ a + x", {"family": "zip", "zero": "~ b"}),
    "absorbed": ("y ~ a + x | g + h:b", {"cluster": "g"}),
    "groups": ("I(y * (h != 0 | a != 'r')) ~ a + x", {"by": ["b", "h"]}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_fit_is_the_fit(rows, tmp_path, name):
    formula, options = MODELS[name]
    fit = rows.poisson.fit(formula, **options)
    loaded, new = pp.load(fit.save(tmp_path / "model.json")), simulate(1)
    limits = None if name == "absorbed" else 0.9
    assert loaded.predict(new, conf_level=limits).equals(fit.predict(new, conf_level=limits))
    assert new.select(loaded.expr("rate")).equals(new.select(fit.expr("rate")))
    for verb in ("tidy", "glance", "vcov"):
        assert getattr(loaded, verb)().equals(getattr(fit, verb)())
    no_table = {"bases": "does not hold", "troubled": "overflows", "zip": "no product"}
    if name in no_table:
        with pytest.raises(pp.FitError, match=no_table[name]):
            loaded.relativities()
    else:
        assert loaded.relativities().equals(fit.relativities())
    same(loaded.evaluate(new), fit.evaluate(new))
    same(loaded.contrast({"a[q]": 2}), fit.contrast({"a[q]": 2}))
    with pytest.raises(pp.FitError, match="loaded fit"):
        loaded.with_vcov("HC0")


@pytest.mark.parametrize("name", MODELS)
def test_version_1_files_still_predict(name):
    """The files are as format version 1 wrote them. Never write them again."""
    expected = pl.read_csv(FIXTURES / "models_v1/predictions.csv")
    loaded = pp.load(FIXTURES / f"models_v1/{name}.json")
    # Where no estimate exists, that release predicted 0.
    known = expected.select(fitted=pl.col(name).replace(0, None))
    same(loaded.predict(expected).select("fitted"), known, 1e-12)


@pytest.mark.parametrize(
    "key",
    [
        pl.col("h") > 2,
        pl.col("h") / 2,
        pl.date(2020, 1, pl.col("h") + 1),
        pl.col("a").cast(pl.Enum(list("rqp"))),
        pl.lit(date(2020, 1, 1)).cast(pl.Datetime("ms", "UTC")),
    ],
)
def test_group_keys_keep_their_types(rows, tmp_path, key):
    fit = rows.with_columns(key=key).poisson.fit("y ~ x", by="key")
    same(pp.load(fit.save(tmp_path / "model.json")).tidy(), fit.tidy())


def test_no_rows_and_no_code_are_saved(tmp_path):
    small, large = (
        simulate(n=n).poisson.fit("y ~ a + x").save(tmp_path / f"{n}.json") for n in (100, 50_000)
    )
    assert large.stat().st_size < 1.2 * small.stat().st_size
    fit = simulate().poisson.fit("y ~ a", exposure=pl.col("t").map_batches(lambda t: t, pl.Float64))
    with pytest.raises(pp.FitError, match="Make it a column"):
        fit.save(small)
    assert pp.load(small).formula == "y ~ a + x"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:300], "not valid JSON"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: "{}", "not a saved"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 3'), "newer release"),
        (lambda text: text.replace('"coefficients": [', '"coefficients": [1'), "damaged"),
    ],
)
def test_damaged_files(tmp_path, damage, message):
    (path := tmp_path / "model.json").write_text(
        damage((FIXTURES / "models_v1/negbin.json").read_text())
    )
    with pytest.raises(pp.DataError, match=message):
        pp.load(path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_random_edits_load_or_raise_our_own_errors(tmp_path):
    rng, path, refused = random.Random(0), tmp_path / "model.json", 0
    files = [json.loads(own.read_text()) for own in sorted(FIXTURES.glob("models_v1/*.json"))]
    for _ in range(400):
        node = (file := copy.deepcopy(rng.choice(files)))["model"]
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.9):
                break
            node = node[key]
        node[key] = rng.choice([None, -1, 0, 10**12, "x", "NaN", [], [[]], {}, True])
        path.write_text(json.dumps(file | {"sha256": checksum(file["model"])}))
        try:
            pp.load(path).tidy()
        except pp.PoissonError:
            refused += 1
    assert refused > 200


def test_version_1_keeps_the_bands_that_it_was_fitted_with():
    values = pl.DataFrame({"v": pl.Series([0.1, 0.7, 0.9], dtype=pl.Float32)})
    fitted = pp.load(FIXTURES / "models_v1/single.json").predict(values)["fitted"]
    assert fitted.to_list() == pytest.approx([2, 2, 8])


VERSION_2 = FIXTURES / "models_v2"


@pytest.mark.parametrize("path", sorted(VERSION_2.glob("*.json")), ids=lambda path: path.stem)
def test_version_2_files_open_whole(path):
    """The files, and the answers beside them, are from release 0.2. Never write them again."""
    loaded, rows = pp.load(path), pl.read_parquet(VERSION_2 / "rows.parquet")
    answers = {}
    for verb, call in {
        "tidy": loaded.tidy,
        "glance": loaded.glance,
        "predict": lambda: loaded.predict(rows).select("fitted"),
        "limits": lambda: loaded.predict(rows, conf_level=0.9).select("^fitted_.*$"),
        "smooths": loaded.smooths,
        "variances": loaded.variances,
        "random_effects": loaded.random_effects,
        "path": loaded.path,
        "relativities": loaded.relativities,
    }.items():
        with suppress(pp.PoissonError):
            answers[verb] = call()
    recorded = pl.read_parquet(VERSION_2 / "answers.parquet").filter(model=path.stem)
    assert recorded.height >= 3
    for verb, text in recorded.select("verb", "frame").rows():
        wanted = pl.DataFrame(json.loads(text), strict=False)
        # The wording may change, and the totals of an interaction's cells need the rows.
        wanted = wanted.drop("message", "exposure", "events", strict=False)
        found = answers[verb].select(wanted.columns)
        same(found, wanted.cast(found.schema), 1e-9)
