"""Conditions on a record, such as `age < 70 and dose_prev != "high"`. They are parsed, never run.

A parsed condition is nested tuples of plain values, so that it can be saved:

    ("and", c, ...)    ("or", c, ...)    ("not", c)    ("in", name, values)    ("<", name, number)

Labels have become level numbers by then, and times model time.
"""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from causalrl.constants.work import LONGEST_CONDITION
from causalrl.data.column import Column
from causalrl.errors import DataError, listing

Condition = Sequence[Any]

_NEVER: Condition = ("or",)
_ORDER = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SIGNS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_SIGNS |= {ast.Eq: "==", ast.NotEq: "!=", ast.In: "in", ast.NotIn: "not in"}
_MIRROR = str.maketrans("<>", "><")
_QUOTED = re.compile(r"""("[^"]*"|'[^']*')|`([^`]+)`""")
_GRAMMAR = (
    "Compare columns with constants (==, !=, <, <=, >, >=, in), and join the comparisons with "
    "and, or and not. Put text in quotes, and a name with spaces in backticks."
)


@dataclass(frozen=True)
class Variable:
    """Something that a condition may name."""

    key: str
    """Its name among the values that `holds` is given."""
    column: Column
    number: Callable[[Any], float] | None = None
    """How a constant is read, if not as a value of the column."""


def holds(condition: Condition, values: Mapping[str, Any], *, unknown: bool = False) -> Any:
    """Where it is true, for arrays or tensors. With `unknown`, where a blank leaves it possible.

    A variable that `values` lacks does not exist at this step, so it equals nothing.
    """
    kind, *rest = condition
    if kind == "not":
        return holds(rest[0], values, unknown=not unknown) ^ True
    if kind in ("and", "or"):
        parts = (holds(part, values, unknown=unknown) for part in rest)
        return reduce(operator.and_ if kind == "and" else operator.or_, parts, kind == "and")
    name, constant = rest
    x = values.get(name)
    if x is None:
        return False
    if kind == "in":
        true = reduce(operator.or_, (abs(x - one) < 1e-9 for one in constant), x < x)
    else:
        true = _ORDER[kind](x, constant)
    return true | (x != x) if unknown else true


def variables_of(*conditions: Condition | None) -> set[str]:
    """The names that these conditions read."""
    names: set[str] = set()
    for kind, *rest in filter(None, conditions):
        names |= variables_of(*rest) if kind in ("and", "or", "not") else {rest[0]}
    return names


def given_only(condition: Condition, names: Container[str]) -> Condition:
    """The condition at a step where only these variables exist. The others equal nothing."""
    kind, *rest = condition
    if kind in ("and", "or", "not"):
        return kind, *(given_only(part, names) for part in rest)
    return condition if rest[0] in names else _NEVER


def parse(text: Any, variables: Mapping[str, Variable]) -> Condition:
    """A user's text as a condition on these `variables`. Errors go on from "The condition is
    wrong:"."""
    if not isinstance(text, str) or len(text) > LONGEST_CONDITION:
        raise DataError(
            f"it must be text of at most {LONGEST_CONDITION:,} characters, such as 'age < 70'."
        )
    aliases: dict[str, str] = {}

    def unquoted(match: re.Match) -> str:
        if match[1]:
            return match[1]
        alias = f"_quoted_{len(aliases)}"
        aliases[alias] = match[2]
        return alias

    try:
        tree = ast.parse(" ".join(_QUOTED.sub(unquoted, text).splitlines()).strip(), mode="eval")
        return _Reader(variables, aliases).condition(tree.body)
    except DataError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise DataError(f"it cannot be read. {_GRAMMAR}") from None


@dataclass(frozen=True)
class _Reader:
    """Turns Python's syntax tree into a condition. `aliases` stand for the names in backticks."""

    variables: Mapping[str, Variable]
    aliases: Mapping[str, str]

    def condition(self, node: ast.expr) -> Condition:
        match node:
            case ast.BoolOp(op, parts):
                return "and" if isinstance(op, ast.And) else "or", *map(self.condition, parts)
            case ast.UnaryOp(ast.Not(), part):
                return "not", self.condition(part)
            case ast.Compare(first, signs, rest):
                links = zip([first, *rest], signs, rest, strict=False)
                return "and", *(self._comparison(*link) for link in links)
            case ast.Name() if self._variable(node).column.levels == (False, True):
                return "in", self._variable(node).key, (1.0,)
        raise DataError(f"{ast.unparse(node)!r} is not a comparison. {_GRAMMAR}")

    def _variable(self, node: ast.Name) -> Variable:
        name = self.aliases.get(node.id, node.id)
        if name not in self.variables:
            raise DataError(
                f"it names {name!r}, but can only name {listing(self.variables, 30)}. If that is "
                "a label, put it in quotes."
            )
        return self.variables[name]

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Condition:
        """One comparison of a variable with constants. Any other form raises ValueError."""
        sign = _SIGNS.get(type(op), "")
        for side in (left, right):
            if isinstance(side, ast.Name):
                self._variable(side)
        membership = sign.endswith("in")
        if not membership and not isinstance(left, ast.Name):
            left, right = right, left
            sign = sign.translate(_MIRROR)
        listed = isinstance(right, ast.Tuple | ast.List | ast.Set)
        if not sign or not isinstance(left, ast.Name) or listed != membership:
            raise ValueError(sign)
        variable = self._variable(left)
        constants = [ast.literal_eval(x) for x in getattr(right, "elts", [right])]
        if sign in _ORDER:
            return _ordered(variable, sign, constants[0])
        equal = "in", variable.key, tuple(_number(variable, x) for x in constants)
        return ("not", equal) if sign in ("!=", "not in") else equal


def _number(variable: Variable, constant: Any) -> float:
    """A constant as the variable's values are held: a number, a level number or model time."""
    column = variable.column
    try:
        number = (variable.number or column.encode_one)(constant)
    except DataError:
        number = math.nan
    if math.isnan(number):
        known = f"one of {listing(column.levels, 20)}" if column.levels else "a value like its own"
        raise DataError(f"it compares {column.name!r} with {constant!r}. Use {known}.")
    return number


def _ordered(variable: Variable, sign: str, constant: Any) -> Condition:
    """Labels are compared by their own values if they are numbers, or else by their order."""
    column = variable.column
    if column.levels is None:
        return sign, variable.key, _number(variable, constant)
    if not any(isinstance(x, str) for x in (*column.levels, constant)):
        ranks = column.levels
        bound = _number(Variable("", Column(column.name)), constant)
    elif column.ordered:
        ranks = tuple(range(len(column.levels)))
        bound = _number(variable, constant)
    else:
        raise DataError(f"the labels of {column.name!r} have no order. Use ==, != or in.")
    codes = (float(k) for k, rank in enumerate(ranks) if _ORDER[sign](rank, bound))
    return "in", variable.key, tuple(codes)
