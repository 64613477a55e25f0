"""R's algebra of model terms, and the variables that they are made of."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from operator import or_
from typing import Literal

import polars as pl

from polars_poisson.core.blocks import Coding
from polars_poisson.core.errors import UsageError
from polars_poisson.core.levels import is_text
from polars_poisson.formula.compiler import Compiler, Schema, arguments, constant, increasing
from polars_poisson.formula.syntax import Node, parse_expression, parse_formula

MAX_TERMS = 5_000
MAX_DEGREE = 50
_PI, _ANY_ENUM = repr(math.pi), pl.Enum([])
_MAX_PAIRINGS, _MAX_KNOTS = 1_000_000, 500

VariableKind = Literal["factor", "number", "score", "scale", "poly", "ns", "s"]
Effect = Literal["fixed", "random", "penalised"]


@dataclass(frozen=True)
class Variable:
    """One factor or numeric basis. `source` is what it reads from each row.

    The `degree` of an `s()` is its `k`, or 0 for the default.
    """

    name: str
    kind: VariableKind
    source: Node
    degree: int = 1
    knots: tuple[float, ...] | None = None
    period: float | None = None
    effect: Effect = "fixed"
    boundary: tuple[float, ...] | None = None

    @property
    def reads_levels(self) -> bool:
        return self.kind in ("factor", "score")

    @property
    def is_learnt(self) -> bool:
        return self.kind in ("scale", "poly", "ns", "s")

    @property
    def columns(self) -> list[str]:
        return [node.value for node in self.source.names()]


@dataclass(frozen=True)
class Part:
    """The terms of one linear predictor, each as positions among the formula's variables.

    `shrunk` numbers the terms that are smooth, random or penalised.
    """

    terms: tuple[tuple[int, ...], ...]
    intercept: bool
    absorbed: tuple[int, ...] = ()
    shrunk: tuple[int, ...] = ()

    def codings(self, variables: tuple[Variable, ...]) -> list[tuple[Coding, ...]]:
        """R's rule: a factor loses its first level where an earlier term spans the rest.

        Without an intercept, the first factor of the model keeps all its levels. So does
        every factor of a shrunk term.
        """
        holding = defaultdict[int, list[set[int]]](list, {i: [{i}] for i in self.absorbed})
        constant_spanned, result = self.intercept, []
        for index, term in enumerate(self.terms):
            if index in self.shrunk:
                result.append(tuple[Coding, ...](["full"] * len(term)))
                continue
            codings: list[Coding] = []
            for position in term:
                rest = set(term) - {position}
                spanned = not rest or any(rest <= other for other in holding[min(rest)])
                if not constant_spanned and variables[position].kind == "factor":
                    spanned, constant_spanned = False, True
                codings.append("treatment" if spanned else "full")
            result.append(tuple(codings))
            for position in term:
                holding[position].append(set(term))
        return result


@dataclass(frozen=True)
class Formula:
    """A parsed model. A zero-inflated one has two parts, any other has one."""

    text: str
    response: Node
    variables: tuple[Variable, ...]
    parts: tuple[Part, ...]
    offsets: tuple[Node, ...]

    @property
    def has_smooths(self) -> bool:
        return any(variable.kind == "s" for variable in self.variables)

    @property
    def has_random(self) -> bool:
        return any(variable.effect == "random" for variable in self.variables)

    def term_name(self, part: int, term: int) -> str:
        return term_name(self.variables, self.parts[part].terms[term])


def term_name(variables: Sequence[Variable], term: tuple[int, ...]) -> str:
    own = [variables[i] for i in term]
    if own[0].effect == "random":
        return f"(1 | {own[0].name})"
    return ":".join(v.name for v in [v for v in own if v.kind == "s"] or own)


def fewest_knots(period: float | None) -> int:
    return 3 if period is None else 4


def factor_of(name: str) -> Variable:
    return Variable(name, "factor", Node("name", name))


def read_formula(
    text: str,
    schema: Schema,
    *,
    zero: str | None = None,
    factors: Collection[str] = (),
    reserved: Collection[str] = (),
) -> Formula:
    """Parse and expand a formula. `factors` are read as such; `.` leaves out `reserved`."""
    if not isinstance(text, str) or not isinstance(zero, str | None):
        raise UsageError("A formula is text, such as 'claims ~ age + region'.")
    # An Enum's levels are slow to hash, and say nothing of the terms.
    columns = tuple((n, _ANY_ENUM if isinstance(t, pl.Enum) else t) for n, t in schema.items())
    return _read(text, columns, zero, tuple(factors), tuple(reserved))


@lru_cache(maxsize=32)
def _read(
    text: str,
    columns: tuple[tuple[str, pl.DataType], ...],
    zero: str | None,
    factors: tuple[str, ...],
    reserved: tuple[str, ...],
) -> Formula:
    schema = dict(columns)
    response, right = (_with_pi(side, schema) for side in parse_formula(text))
    Compiler(schema).number(response)
    if not list(response.names()):
        raise response.error("The response must name a column.")
    absorbed = None
    if right.operators[:1] == ("|",):
        if len(right.args) > 2:
            raise right.args[2].error("A formula has at most one '|'. Join factors with '+'.")
        right, absorbed = right.args
    apart = [response, *_offsets_in(right), *([absorbed] if absorbed else [])]
    taken = {*reserved, *(name.value for node in apart for name in node.names())}
    algebra = _Algebra(schema, factors, [name for name in schema if name not in taken])
    parts = [algebra.part(right, absorbed)]
    offsets = tuple(algebra.offsets.values())
    if zero is not None:
        algebra.offsets = {}
        parts.append(algebra.part(_with_pi(parse_expression(zero), schema), None))
        for offset in algebra.offsets.values():
            raise offset.error("The zero part takes no offset.")
    variables, kept = _without_unused(list(algebra.variables), parts)
    for variable in variables:
        if variable.source == response:
            raise variable.source.error("The response cannot also be a predictor.")
    variables = tuple(replace(own, name=own.name.replace(_PI, "pi")) for own in variables)
    return Formula(text, response, variables, kept, offsets)


def _with_pi(node: Node, schema: Schema) -> Node:
    """As a number, so that a column of that name in new data cannot take its place."""
    if "pi" in schema or all(name.value != "pi" for name in node.names()):
        return node
    if node.kind == "name":
        return replace(node, kind="number", value=_PI)
    return replace(node, args=tuple(_with_pi(arg, schema) for arg in node.args))


def _offsets_in(node: Node) -> list[Node]:
    if node.kind == "call":
        return [node] if node.value == "offset" else []
    return [offset for arg in node.args for offset in _offsets_in(arg)]


def _without_unused(
    variables: list[Variable], parts: list[Part]
) -> tuple[tuple[Variable, ...], tuple[Part, ...]]:
    used = sorted({i for part in parts for term in (*part.terms, part.absorbed) for i in term})
    moved = {old: new for new, old in enumerate(used)}.__getitem__
    return tuple(variables[i] for i in used), tuple(
        replace(
            part,
            terms=tuple(tuple(map(moved, term)) for term in part.terms),
            absorbed=tuple(map(moved, part.absorbed)),
        )
        for part in parts
    )


class _Algebra:
    """Expands a tree to terms. A term is a bit mask over the variables met so far."""

    def __init__(self, schema: Schema, factors: Collection[str], others: list[str]) -> None:
        self.schema, self.factors, self.others = schema, factors, others
        self.variables: dict[Variable, int] = {}
        self.offsets: dict[str, Node] = {}
        self.mentioned: dict[int, None] = {}
        self.shrunk: set[int] = set()
        self.intercept = True
        self.pairings = 0

    def part(self, node: Node, absorbed: Node | None) -> Part:
        self.intercept, self.mentioned = True, {}
        masks = self.expand(node, adding=True)
        masks.sort(key=lambda mask: 1 if mask in self.shrunk else mask.bit_count())
        terms = [tuple(i for i in self.mentioned if mask >> i & 1) for mask in masks]
        shrunk = tuple(k for k, mask in enumerate(masks) if mask in self.shrunk)
        if absorbed is None:
            if not (terms or self.intercept or self.offsets):
                raise node.error("The model has no terms and no intercept.")
            return Part(tuple(terms), self.intercept, (), shrunk)
        added = set(absorbed.operators) == {"+"}
        factors = dict.fromkeys(
            map(self._position, map(self._grouping, absorbed.args if added else [absorbed]))
        )
        return Part(tuple(terms), True, tuple(factors), shrunk)

    def _grouping(self, node: Node) -> Variable:
        """A factor after a bar."""
        if set(node.operators) == {":"}:
            for arg in node.args:
                Compiler(self.schema).factor(arg)
            return Variable(node.text, "factor", node)
        if node.kind not in ("name", "call"):
            raise node.error("After '|', name factors, or combinations such as a:b.")
        if node.kind == "name":
            Compiler(self.schema).factor(node)
        variable = self._variable(node)
        if variable.kind not in ("factor", "number"):
            raise node.error("Only factors can follow '|'.")
        return replace(variable, kind="factor")

    def _random(self, node: Node) -> list[int]:
        left, right, *more = node.args
        if left.text != "1" or more:
            raise node.error(
                "Random slopes are not supported. Write a random intercept as (1 | g), "
                "or a curve for each level as s(x, by=g)."
            )
        if right.operators[:1] == ("+",):
            raise right.error("Give each factor brackets of its own: (1 | a) + (1 | b).")
        groupings, outer = [], list[Node]()
        for inner in right.args if set(right.operators) == {"/"} else [right]:
            outer += inner.args if set(inner.operators) == {":"} else [inner]
            joints = (":",) * (len(outer) - 1)
            groupings.append(
                Node("chain", "", tuple(outer), joints, right.place) if joints else inner
            )
        masks = [
            1 << self._position(replace(self._grouping(g), effect="random")) for g in groupings
        ]
        self.shrunk.update(masks)
        return masks

    def _smooth(self, node: Node) -> int:
        if len(node.args) > 1 and node.args[1].kind == "name":
            raise node.args[1].error("s() takes one number. For a curve by level, write by=g.")
        found = arguments(node, "x", "k", "by", "period", optional=3)
        Compiler(self.schema).number(found["x"])
        period = constant(found["period"]) if "period" in found else None
        k = _whole(found["k"], _MAX_KNOTS) if "k" in found else 0
        if period is not None and period <= 0:
            raise found["period"].error("The period must be positive.")
        if 0 < k < (least := fewest_knots(period)):
            raise found["k"].error(f"This curve needs k={least} or more.")
        mask = 0
        if "by" in found:
            if (by := self._variable(found["by"])).kind != "factor":
                raise found["by"].error(f"by= takes a factor. Write C({found['by'].text}).")
            mask = 1 << self._position(by)
        mask |= 1 << self._position(Variable(node.text, "s", found["x"], k, period=period))
        self.shrunk.add(mask)
        return mask

    def _position(self, variable: Variable) -> int:
        position = self.variables.setdefault(variable, len(self.variables))
        self.mentioned[position] = None
        return position

    def expand(self, node: Node, *, adding: bool) -> list[int]:
        match node.kind:
            case "number" if float(node.value) in (0, 1):
                self.intercept = (float(node.value) == 1) == adding
                return []
            case "name" if node.value == "." and "." not in self.schema:
                names = [replace(node, value=name) for name in self.others]
                return self._unique(node, (1 << self._position(self._variable(n)) for n in names))
            case "call" if node.value == "offset":
                offset = arguments(node, "x")["x"]
                Compiler(self.schema).number(offset)
                if not adding:
                    raise node.error("An offset is added. To subtract one, write offset(-x).")
                self.offsets[offset.text] = offset
                return []
            case "call" if node.value == "s":
                return [self._smooth(node)]
            case "group" if node.args[0].operators[:1] == ("|",):
                return self._random(node.args[0])
            case "name" | "call":
                return [1 << self._position(self._variable(node))]
            case "group":
                return self.expand(node.args[0], adding=adding)
            case "prefix" if node.value != "!":
                terms = self.expand(node.args[0], adding=adding == (node.value == "+"))
                return terms if node.value == "+" else []
            case "chain":
                return self._chain(node, adding)
        raise node.error("This is not a model term. Arithmetic goes inside I(...).")

    def _chain(self, node: Node, adding: bool) -> list[int]:
        if node.operators[0] not in ("+", "-") and (offsets := _offsets_in(node)):
            raise offsets[0].error("An offset cannot be part of an interaction.")
        left = self.expand(node.args[0], adding=adding)
        for op, arg in zip(node.operators, node.args[1:], strict=True):
            if op == "^":
                left = self._power(node, left, arg)
                continue
            if op not in ("+", "-", ":", "*", "/", "%in%"):
                raise node.error(f"'{op}' does not join model terms. Put it inside I(...).")
            right = self.expand(arg, adding=adding != (op == "-"))
            if op == "-":
                removed = set(right)
                left = [term for term in left if term not in removed]
            elif op == ":":
                left = self._cross(node, left, right)
            elif op == "%in%":
                left = self._cross(node, left, [reduce(or_, right, 0)])
            elif op == "/":
                left = self._unique(node, left + self._cross(node, [reduce(or_, left, 0)], right))
            else:
                crossed = self._cross(node, left, right) if op == "*" else []
                left = self._unique(node, left + right + crossed)
        return left

    def _power(self, node: Node, base: list[int], exponent: Node) -> list[int]:
        terms = base
        for _ in range(min(_whole(exponent, MAX_TERMS), len(base)) - 1):
            terms = self._cross(node, base, terms)
        return terms

    def _cross(self, node: Node, left: list[int], right: list[int]) -> list[int]:
        if self.shrunk & {*left, *right}:
            raise node.error(
                "s() and (1 | g) cannot be part of an interaction. "
                "Write s(x, by=g) for a curve by level, or (1 | a:b) for a combination."
            )
        self.pairings += len(left) * len(right)
        return self._unique(node, (a | b for a in left for b in right))

    def _unique(self, node: Node, terms: Iterable[int]) -> list[int]:
        if self.pairings > _MAX_PAIRINGS or len(unique := dict.fromkeys(terms)) > MAX_TERMS:
            raise node.error(f"This expands past the limit of {MAX_TERMS:,} terms.")
        return list(unique)

    def _variable(self, node: Node) -> Variable:
        compiler = Compiler(self.schema)
        call = node.value if node.kind == "call" else None
        if not any(node.names()):
            compiler.typed(node)
            raise node.error("A term must name a column.")
        if call in ("C", "factor", "score"):
            source = arguments(node, "x")["x"]
            if call != "score" and set(source.operators) == {":"}:
                return self._grouping(source)
            compiler.factor(source)
            if call == "score":
                return Variable(node.text, "score", source)
            return Variable(_display(source), "factor", source)
        if call in ("scale", "poly", "ns"):
            variable = _basis(node)
            compiler.number(variable.source)
            return variable
        dtype = compiler.typed(node)[1]
        if is_text(dtype) or dtype == pl.Boolean or (not call and node.value in self.factors):
            return Variable(_display(node), "factor", node)
        if not dtype.is_temporal():
            compiler.number(node)
        return Variable(_display(node), "number", node)


def _display(node: Node) -> str:
    """A column goes by its own name, unless that could be mistaken for another term."""
    if node.kind != "name":
        return node.text
    confusing = node.value in ("term", "(Intercept)") or ":" in node.value or "[" in node.value
    return f"`{node.value}`" if confusing else node.value


def _whole(node: Node, most: int) -> int:
    number = constant(node)
    if not (number.is_integer() and 1 <= number <= most):
        raise node.error(f"Expected a whole number from 1 to {most:,}.")
    return int(number)


def _basis(node: Node) -> Variable:
    if node.value == "scale":
        return Variable(node.text, "scale", arguments(node, "x")["x"])
    if node.value == "poly":
        found = arguments(node, "x", "degree")
        return Variable(node.text, "poly", found["x"], _whole(found["degree"], MAX_DEGREE))
    found = arguments(node, "x", "df", "knots", "boundary", optional=3)
    if ("df" in found) == ("knots" in found):
        raise node.error("Write ns(x, df) or ns(x, knots=[...]).")
    knots, boundary = (increasing(found[n]) if n in found else None for n in ("knots", "boundary"))
    if boundary and len(boundary) != 2:
        raise found["boundary"].error("The boundary is two numbers, such as [0, 100].")
    degree = len(knots) + 1 if knots else _whole(found["df"], MAX_DEGREE)
    return Variable(node.text, "ns", found["x"], degree, knots, boundary=boundary)
