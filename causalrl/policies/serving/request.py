"""What a caller says of the rows that a policy is asked about."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from causalrl.data import Column, Schema
from causalrl.data.ingest.codes import Real, one_or_several
from causalrl.errors import CausalRLError, listing


@dataclass(frozen=True)
class Request:
    """The caller's word, and what the request shows beyond the rows of one step."""

    first_visit: bool = False
    real: Mapping[str, np.ndarray | None] = field(default_factory=dict)
    """By column, the values that are vouched for. None stands for all."""
    untimed: bool = False
    """Whether the rows came with no times."""
    bare: bool = False
    """Whether a row came with no word of what went before it."""
    doubt: str = ""
    """A sign that the rows are not first visits, which counts where their times cannot tell."""
    closing: int | None = None
    """The step of a table's last rows, if they only hold the states that decisions led to."""
    supposed: bool = False
    """Whether the package is asking, as an audit does of worlds that it made up."""

    @classmethod
    def of(cls, schema: Schema, first_visit: bool, real: Real) -> Request:
        """The caller's keywords, added to those of any policy that is asking on its own behalf."""
        if not isinstance(first_visit, bool | np.bool_):
            raise CausalRLError(f"first_visit= must be True or False, not {first_visit!r}.")
        outer = _UNDER_WAY.get() or cls()
        return replace(
            outer,
            first_visit=outer.first_visit or bool(first_visit),
            real={**outer.real, **_vouched(schema, real)},
        )

    def vouches_for(self, name: str, values: np.ndarray) -> np.ndarray:
        """Which of a column's values the caller has called real."""
        real = self.real.get(name, ())
        return np.ones(values.shape, bool) if real is None else np.isin(values, real)

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """A user's policy may call a learnt one's `step`, which must hear the same request."""
        token = _UNDER_WAY.set(self)
        try:
            yield
        finally:
            _UNDER_WAY.reset(token)


_UNDER_WAY: ContextVar[Request | None] = ContextVar("request", default=None)


def present_request() -> Request:
    """The request that is being served. If there is none, the package itself is asking."""
    return _UNDER_WAY.get() or Request(supposed=True)


def _vouched(schema: Schema, real: Real) -> dict[str, np.ndarray | None]:
    if not isinstance(real, Iterable):
        raise CausalRLError(
            f"real= takes columns, or maps a column to its values, as in {{'pain': [99]}}, not "
            f"{real!r}."
        )
    if not isinstance(real, Mapping):
        real = dict.fromkeys(one_or_several(real))
    # Some of them are never checked, but the `real=` of training may name them.
    columns = [*schema.key_columns, *schema.columns, *filter(None, (schema.weights, schema.end))]
    if unknown := [name for name in real if name not in columns]:
        raise CausalRLError(
            f"real= names {listing(unknown)}. Name some of the columns {listing(columns, 30)}."
        )
    numeric = {name for name, column in schema.columns.items() if column.levels is None}
    return {name: _numbers(name, values) for name, values in real.items() if name in numeric}


def _numbers(name: str, values: Any) -> np.ndarray | None:
    if values is None:
        return None
    return np.array([Column(name).encode_one(x) for x in one_or_several(values)])
