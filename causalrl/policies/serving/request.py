"""What a caller says of the rows that a policy is asked about."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace

import numpy as np

from causalrl.data import Column, Schema
from causalrl.data.ingest.codes import Real, one_or_several
from causalrl.errors import CausalRLError, listing


@dataclass
class Request:
    """The caller's word, and what the request shows beyond the rows of one step."""

    real: dict[str, list[float] | None]
    """By column, the values that are vouched for. None stands for all."""
    first_visit: bool = False
    untimed: bool = False
    """Whether the rows came with no times."""
    bare: bool = False
    """Whether a row came with no word of what went before it."""
    doubt: str = ""
    """A sign that the rows are not first visits, which counts where their times cannot tell."""
    closing: int | None = None
    """The step of a table's last rows, if they only hold the states that decisions led to."""
    internal: bool = False
    """Whether the package is asking, as an audit does of worlds that it made up."""

    @classmethod
    def of(cls, schema: Schema, first_visit: bool, real: Real) -> Request:
        """The caller's keywords, added to those of any policy that is asking on its own behalf."""
        if not isinstance(first_visit, bool | np.bool_):
            raise CausalRLError(f"first_visit= must be True or False, not {first_visit!r}.")
        if not isinstance(real, Iterable):
            raise CausalRLError(
                "real= takes columns, or maps a column to its values, as in {'pain': [99]}, not "
                f"{real!r}."
            )
        if not isinstance(real, Mapping):
            real = dict.fromkeys(one_or_several(real))
        # Some of these are never checked, but the `real=` of training may name them.
        names = [*schema.key_columns, *schema.columns, *filter(None, (schema.weights, schema.end))]
        unknown = [name for name in real if name not in names]
        if unknown:
            raise CausalRLError(
                f"real= names {listing(unknown)}. Name some of the columns {listing(names, 30)}."
            )
        outer = _UNDER_WAY.get(cls({}))
        vouched = outer.real.copy()
        for name, values in real.items():
            if name in schema.columns and schema.columns[name].levels is None:
                numbers = map(Column(name).encode_one, one_or_several(values))
                vouched[name] = None if values is None else list(numbers)
        return replace(outer, first_visit=outer.first_visit or first_visit, real=vouched)

    @staticmethod
    def present() -> Request:
        """The request that is being served. If there is none, the package itself is asking."""
        return _UNDER_WAY.get(Request({}, internal=True))

    @contextmanager
    def under_way(self) -> Iterator[None]:
        """Serve the request. A user's policy may call a learnt one's `step`, which must hear it."""
        token = _UNDER_WAY.set(self)
        try:
            yield
        finally:
            _UNDER_WAY.reset(token)


_UNDER_WAY = ContextVar[Request]("request")
