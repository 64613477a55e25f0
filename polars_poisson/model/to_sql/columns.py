"""The columns that a model reads: a table's own, or those that its job made of them."""

from collections.abc import Callable

import sqlglot
from sqlglot import exp

from polars_poisson.data.recipe import Recipe
from polars_poisson.model.to_sql.parts import (
    Sql,
    binary,
    divisor,
    double,
    is_finite,
    is_known,
    log,
    number,
    operand,
    refusal,
    root,
)

# What means the same in Polars' SQL and in a database's, once numbers are doubles.
_ARITHMETIC = exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Pow
_FUNCTIONS = exp.Neg, exp.Abs, exp.Exp, exp.Floor, exp.Ceil
_PLAIN = (
    *(exp.Paren, exp.Boolean, exp.Null, exp.Case, exp.If, exp.Coalesce, exp.Nullif, exp.DataType),
    *(exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.Between, exp.In, exp.Is),
    *(exp.And, exp.Or, exp.Not, exp.Lower, exp.Upper, exp.Least, exp.Greatest),
)


def _is_in_a_branch(node: Sql) -> bool:
    """Whether it is computed only as the result of a CASE, with no comparison in between."""
    while node.parent and isinstance(
        node.parent, (*_ARITHMETIC, *_FUNCTIONS, exp.Paren, exp.Ln, exp.Sqrt)
    ):
        node = node.parent
    is_result = node.arg_key in ("true", "false", "default")
    return (
        is_result
        and node.find_ancestor(exp.Predicate, exp.Coalesce, exp.Least, exp.Greatest) is None
    )


class Columns:
    """`guards` hold where no step of the recipe meets NaN or an infinity, on which they differ."""

    def __init__(self, recipe: Recipe, *, is_sqlite: bool) -> None:
        self.is_sqlite, self._made = is_sqlite, dict[str, Sql]()
        self._floats, self.guards = dict(recipe.floats), dict[str, Sql]()
        for name, text in recipe.columns.items():
            try:
                made = self._translated(sqlglot.parse_one(text, read="duckdb"))
            except (sqlglot.errors.SqlglotError, NotImplementedError) as error:
                raise refusal(
                    f"its job makes the column {name!r} with {str(error)[:80]}, which may mean "
                    "something else in a database. Make that column before the job."
                ) from None
            self._made[name] = operand(made)
            self._floats.pop(name, None)

    def __getitem__(self, name: str) -> Sql:
        if name in self._made:
            return self._made[name]
        if self.is_sqlite:  # It would read a missing column in double quotes as text.
            return exp.Var(this="`" + name.replace("`", "``") + "`")
        return exp.column(name, quoted=True)

    def _translated(self, node: Sql) -> Sql:
        if isinstance(node, exp.Column):
            if node.name in self._floats:
                self._require(node, self[node.name], is_finite)
            return self[node.name]
        if isinstance(node, exp.Literal):
            return node if node.is_string or node.is_int else number(float(node.name))
        if isinstance(node, _ARITHMETIC):
            left, right = map(self._as_double, (node.left, node.right))
            if isinstance(node, exp.Div) and node.right.find(exp.Column):
                self._require(node, right, lambda own: binary(exp.NEQ, own, 0))
                right = divisor(right)
            return binary(type(node), left, right)
        if isinstance(node, exp.Ln | exp.Sqrt):
            value, guarded = self._as_double(node.this), log if isinstance(node, exp.Ln) else root
            self._require(node, value, lambda own: is_known(guarded(own)))
            return guarded(value)
        if isinstance(node, _FUNCTIONS):
            return type(node)(this=self._as_double(node.this))
        is_date = isinstance(node, exp.Cast) and node.is_type("date") and node.this.is_string
        compares = isinstance(node, exp.Predicate | exp.Nullif) and not isinstance(node, exp.Is)
        if compares and any(self._floats.get(own.name) == 32 for own in node.find_all(exp.Column)):
            raise NotImplementedError(f"a comparison in Float32, {node.sql('duckdb')}")
        if not (is_date or isinstance(node, _PLAIN)):
            raise NotImplementedError(node.sql("duckdb"))
        return type(node)(**{key: self._argument(own) for key, own in node.args.items()})

    def _require(self, node: Sql, value: Sql, test: Callable[[Sql], Sql]) -> None:
        """A null passes. A step that a CASE may skip is left to the null that it then gives."""
        if not _is_in_a_branch(node):
            self.guards[node.sql()] = exp.Or(
                this=exp.Not(this=operand(is_known(value))), expression=test(value)
            )

    def _argument(self, value: object) -> object:
        if isinstance(value, list):
            return list(map(self._argument, value))
        return self._translated(value) if isinstance(value, Sql) else value

    def _as_double(self, node: Sql) -> Sql:
        if node.find(exp.Cast):  # Arithmetic on dates.
            raise NotImplementedError(node.sql("duckdb"))
        return double(self._translated(node))
