"""Formula text to a tree, and back. Nothing here evaluates anything."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from polars_poisson.core.errors import FormulaError, printable

MAX_LENGTH = 200_000
MAX_DEPTH = 60

_NAME = r"(?:[^\W\d]|\.(?!\d))[\w.]*"
_TOKEN = re.compile(
    rf"""(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)|(?P<name>{_NAME})
    |(?P<quoted>`(?:[^`\\]|\\.)*`)|(?P<text>"[^"]*"|'[^']*')
    |(?P<symbol>%in%|%/%|%%|\*\*|[<>=!]=|[-+*/:^~|&!<>=(),\[\]])|(?P<space>\s+)|(?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
# R's precedence, loosest first.
_LEVELS = (("~",), ("|",), ("&",), COMPARISONS, ("+", "-"), ("*", "/"), ("%in%", "%%", "%/%"))
_BINDING = {op: 2 * rank + 2 for rank, ops in enumerate((*_LEVELS, (":",), ("^",))) for op in ops}
_PREFIX = {"!": _BINDING["&"], "-": _BINDING[":"], "+": _BINDING[":"]}
_TIGHT = ("^", ":", "/", "%%", "%/%")

Kind = Literal["name", "number", "text", "call", "keyword", "list", "group", "prefix", "chain"]


@dataclass(frozen=True)
class Node:
    """A piece of a formula. A `chain` joins its `args` from the left with its `operators`."""

    kind: Kind
    value: str
    args: tuple["Node", ...] = ()
    operators: tuple[str, ...] = ()
    place: tuple[str, int, int] = field(default=("", 0, 0), compare=False, repr=False)

    @property
    def is_whole_number(self) -> bool:
        """Whether this is a run of digits that a 128-bit integer holds."""
        return self.kind == "number" and self.value.isdigit() and len(self.value) < 39

    @cached_property
    def text(self) -> str:
        """The node as R would print it."""
        inner = [arg.text for arg in self.args]
        match self.kind:
            case "name":
                return quote(self.value)
            case "number":
                is_long = self.is_whole_number and int(self.value) > 2**53
                return str(int(self.value)) if is_long else number_text(float(self.value))
            case "text":
                return f"'{self.value}'" if '"' in self.value else f'"{self.value}"'
            case "call" | "group":
                return f"{self.value}({', '.join(inner)})"
            case "keyword":
                return f"{self.value}={inner[0]}"
            case "list":
                return f"[{', '.join(inner)}]"
            case "prefix":
                return self.value + inner[0]
        joints = ["", *(op if op in _TIGHT else f" {op} " for op in self.operators)]
        return "".join(joint + part for joint, part in zip(joints, inner, strict=True))

    def names(self) -> Iterator["Node"]:
        if self.kind == "name":
            yield self
        for arg in self.args:
            yield from arg.names()

    def error(self, message: str) -> FormulaError:
        return error_at(message, *self.place)


def number_text(number: float) -> str:
    return repr(number).removesuffix(".0")


def quote(name: str) -> str:
    plain = re.fullmatch(_NAME, name)
    return name if plain else "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"


def error_at(message: str, source: str, start: int, end: int) -> FormulaError:
    """An error that shows the formula with a mark under the place."""
    if not source:
        return FormulaError(message)
    line = re.sub(r"\s", " ", source)
    end = min(end, start + 60)
    before, marked = printable(line[max(0, start - 50) : start]), printable(line[start:end])
    mark = " " * len(before) + "^" * max(1, len(marked))
    return FormulaError(f"{message}\n  {before}{marked}{printable(line[end : end + 30])}\n  {mark}")


class _Token(NamedTuple):
    kind: str
    text: str
    start: int
    end: int


class _Parser:
    def __init__(self, source: str) -> None:
        self.source = source
        found = (m for m in _TOKEN.finditer(source) if m.lastgroup != "space")
        self.tokens = [
            _Token(m.lastgroup or "", "^" if m[0] == "**" else m[0], *m.span()) for m in found
        ]
        self.tokens += [_Token("end", "", len(source), len(source))] * 2
        self.at = 0

    @property
    def next(self) -> _Token:
        return self.tokens[self.at]

    def accept(self, symbol: str) -> bool:
        found = self.next.text == symbol
        self.at += found
        return found

    def unexpected(self, wanted: str) -> FormulaError:
        token = self.next
        found = "the end of the formula" if token.kind == "end" else repr(token.text[:40])
        message = f"Expected {wanted}, but found {found}."
        if token.kind in ("name", "other"):
            message += " Put a column name with spaces or symbols between backticks."
        return error_at(message, self.source, token.start, token.end)

    def since(self, first: _Token) -> tuple[str, int, int]:
        return self.source, first.start, self.tokens[self.at - 1].end

    def expression(self, binding: int, depth: int) -> Node:
        first = self.next
        if depth > MAX_DEPTH:
            message = f"The formula nests more than {MAX_DEPTH} levels deep."
            raise error_at(message, self.source, first.start, first.end)
        left = self.operand(depth + 1)
        while (level := _BINDING.get(self.next.text, 0)) > binding:
            args, operators = [left], []
            while _BINDING.get(self.next.text) == level:
                operators.append(self.next.text)
                self.at += 1
                # Powers bind to the right, everything else to the left.
                args.append(self.expression(level - (operators[-1] == "^"), depth + 1))
            left = Node("chain", "", tuple(args), tuple(operators), self.since(first))
        return left

    def operand(self, depth: int) -> Node:
        token = self.next
        if token.kind in ("end", "other", "symbol") and token.text not in ("(", "[", *_PREFIX):
            raise self.unexpected("a column, a number or a bracket")
        self.at += 1
        if token.text in _PREFIX:
            inner = self.expression(_PREFIX[token.text], depth)
            return Node("prefix", token.text, (inner,), place=self.since(token))
        if token.text == "(":
            inner = self.expression(_BINDING["~"], depth)
            if not self.accept(")"):
                raise self.unexpected("')'")
            return Node("group", "", (inner,), place=self.since(token))
        if token.text == "[" or (token.text == "c" and self.accept("(")):
            items = self.arguments("]" if token.text == "[" else ")", depth)
            return Node("list", "", items, place=self.since(token))
        if token.kind == "name" and self.accept("("):
            return Node("call", token.text, self.arguments(")", depth), place=self.since(token))
        if token.kind == "number":
            if float(token.text) == float("inf"):
                raise error_at("This number is too large.", *self.since(token))
            return Node("number", token.text, place=self.since(token))
        if token.kind == "text":
            return Node("text", token.text[1:-1], place=self.since(token))
        name = token.text if token.kind == "name" else re.sub(r"\\(.)", r"\1", token.text[1:-1])
        return Node("name", name, place=self.since(token))

    def arguments(self, closer: str, depth: int) -> tuple[Node, ...]:
        items: list[Node] = []
        while not self.accept(closer):
            if items and not self.accept(","):
                raise self.unexpected(f"',' or '{closer}'")
            first = self.next
            named = first.kind == "name" and self.tokens[self.at + 1].text == "="
            self.at += 2 * named
            item = self.expression(_BINDING["~"], depth)
            items.append(
                Node("keyword", first.text, (item,), place=self.since(first)) if named else item
            )
        return tuple(items)


def _parser(source: str) -> _Parser:
    if not isinstance(source, str):
        raise FormulaError(f"A formula is text such as 'y ~ x', not {type(source).__name__}.")
    if len(source) > MAX_LENGTH:
        raise FormulaError(f"The formula is longer than the limit of {MAX_LENGTH:,} characters.")
    if surrogate := re.search("[\ud800-\udfff]", source):
        raise error_at("This is not valid text.", source, *surrogate.span())
    return _Parser(source)


def _rest(parser: _Parser) -> Node:
    node = parser.expression(_BINDING["~"], 0)
    if parser.next.kind != "end":
        raise parser.unexpected("an operator such as '+'")
    return node


def parse_expression(source: str) -> Node:
    """Parse one side of a formula. A leading `~` is allowed."""
    parser = _parser(source)
    parser.accept("~")
    return _rest(parser)


def parse_formula(source: str) -> tuple[Node, Node]:
    """Parse `response ~ terms`."""
    parser = _parser(source)
    response = parser.expression(_BINDING["~"], 0)
    if not parser.accept("~"):
        raise parser.unexpected("'~' after the response, as in 'y ~ x'")
    return response, _rest(parser)
