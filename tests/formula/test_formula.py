import random

import numpy as np
import polars as pl
import pytest

import polars_poisson as pp
from tests.helpers import same


def terms(rows, formula, **options):
    return " ".join(rows.poisson.fit(formula, **options).tidy()["term"])


@pytest.mark.parametrize(
    ("right", "expected"),
    [
        ("b * x", "(Intercept) b[v] x b[v]:x"),
        ("x:b", "(Intercept) x:b[u] x:b[v]"),
        ("b / x", "(Intercept) b[v] b[u]:x b[v]:x"),
        ("0 + x + b + a", "x b[u] b[v] a[q] a[r]"),
        ("b:t + a:x + x - 1", "x b[u]:t b[v]:t a[q]:x a[r]:x"),
        ("(b + x + t)^2 - b:x", "(Intercept) b[v] x t b[v]:t x:t"),
        ("I(x**2) + log(t+1) + I(x/t)", "(Intercept) I(x^2) log(t + 1) I(x/t)"),
        ("C(w) + I(x > 0 & a != 'p')", '(Intercept) w[2] w[3] I(x > 0 & a != "p")[true]'),
        ("cut(x, [-1, 0.5])", "(Intercept) cut(x, [-1, 0.5])[-1-0.5] cut(x, [-1, 0.5])[0.5+]"),
        ("ns(x, 2) + scale(t)", "(Intercept) ns(x, 2)[1] ns(x, 2)[2] scale(t)"),
    ],
)
def test_columns_are_named_and_ordered_as_in_r(rows, right, expected):
    assert terms(rows, f"y ~ {right}") == expected


def test_dot_leaves_out_columns_with_a_role(rows):
    assert (
        terms(rows.select("y", "x", "t", "w", "b"), "y ~ .", exposure="t", weights="w")
        == "(Intercept) x b[v]"
    )


def test_functions_compute_what_they_say(rows):
    x = pl.col("x")
    made = rows.with_columns(u=-(x**2) + 2 * x.abs().sqrt(), v=x.clip(-1, 0.5), e=x.exp().log1p())
    direct = rows.poisson.fit("y ~ I(-x^2 + 2 * sqrt(abs(x))) + clip(x, -1, 0.5) + log1p(exp(x))")
    same(direct.tidy()[:, 3:], made.poisson.fit("y ~ u + v + e").tidy()[:, 3:])


@pytest.mark.parametrize(
    "order",
    [
        ["<5", "5-9", "10-14", ">75"],
        ["apple", "Banana", "cherry", "élan", "fig"],
        ["id_2", "id_03", "id_10"],
        ["-10", "-2", "0.25", "0.5", "3"],
        ["1mg", "1.25mg", "1.5mg", "10mg", "500mg", "1,000mg"],
    ],
)
def test_levels_sort_as_people_would(order):
    frame = pl.DataFrame({"k": order[::-1], "y": 3})
    assert frame.poisson.fit("y ~ 0 + k").tidy()["level"].to_list() == order
    assert frame.xtab.to_cells("k")["k"].to_list() == order


def test_reference_and_levels(rows):
    assert (
        terms(rows, "y ~ a + w", reference={"a": "r", "w": 2}) == "(Intercept) a[p] a[q] w[1] w[3]"
    )
    assert terms(rows, "y ~ a", levels={"a": ["r", "q", "p"]}) == "(Intercept) a[q] a[p]"
    heavy = pl.when(a="q").then(9.0).otherwise(1.0)
    assert terms(rows, "y ~ a", reference="largest", exposure=heavy) == "(Intercept) a[p] a[r]"
    with pytest.raises(pp.DataError, match="no level 'Q'. Did you mean 'q'"):
        rows.poisson.fit("y ~ a", reference={"a": "Q"})
    with pytest.raises(pp.DataError, match="leaves out 'r'"):
        rows.poisson.fit("y ~ a", levels={"a": ["q", "p"]})


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ a + hole", r"Did you mean 'holes'\?\n  y ~ a \+ hole\n {10}\^{4}$"),
        ("y ~ a + ", "found the end"),
        ("y ~ (a", "Expected '\\)'"),
        ("y", "Expected '~'"),
        ("y ~ np.log(x)", "Did you mean 'log'"),
        ("y ~ __import__('os').system('true')", "Expected an operator"),
        ("y ~ x + 2", "inside I"),
        ("y ~ " + "(" * 500 + "x" + ")" * 500, "nests more than"),
        ("y ~ " + " * ".join(f"I(x + {k})" for k in range(40)), "expands past"),
        ("y ~ " + "x + " * 60_000 + "x", "longer than"),
    ],
    ids=lambda value: value[:30],
)
def test_errors_show_the_place(rows, given, formula, message):
    with pytest.raises(pp.FormulaError, match=message):
        given(rows).poisson.fit(formula)


@pytest.mark.filterwarnings("ignore::polars_poisson.PoissonWarning")
def test_random_text_fits_or_raises_our_own_errors(rows):
    rng, few = random.Random(0), rows.head(60)
    atoms = ["a", "b", "x", "t", "w", "y", ".", "0", "1", "2", "1e308", "'p'", "[1, 2]", "`a`", "é"]
    calls = [
        "I",
        "C",
        "log",
        "exp",
        "ns",
        "poly",
        "cut",
        "clip",
        "scale",
        "offset",
        "score",
        "diag",
        "symm",
    ]

    def piece(depth):
        if not depth or rng.random() < 0.3:
            return rng.choice(atoms)
        if rng.random() < 0.4:
            inner = ", ".join(piece(depth - 1) for _ in range(rng.choice([1, 1, 2, 3])))
            return f"{rng.choice(calls)}({inner})"
        form = rng.choice(["{} {} {}", "({} {} {})", "-{} {} {}"])
        return form.format(
            piece(depth - 1), rng.choice([*"+++-*:/^|>&", "==", "%in%"]), piece(depth - 1)
        )

    fitted = 0
    for _ in range(2_500):
        text = list(f"y ~ {piece(3)}")
        if rng.random() < 0.2:
            text[rng.randrange(len(text))] = rng.choice("()[]`'\\~=!,\0\n")
        try:
            fitted += np.isfinite(few.poisson.fit("".join(text)).glance()["deviance"].item())
        except pp.PoissonError as error:
            assert str(error)
    assert fitted > 300
