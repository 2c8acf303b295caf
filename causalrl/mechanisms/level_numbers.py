"""Refusing a mechanism that would take level numbers for the numbers that they stand for.

Doses of 0, 25, 50 and 200 that were read as labels reach a mechanism as 0, 1, 2 and 3. It may index
by those, and compare them. To find anything else, it is run on tensors that watch their own use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from causalrl.errors import ModelError, listing
from causalrl.model.equation import Equation
from causalrl.model.handlers import seeded, unvalidated
from causalrl.model.model import Model

_KEEPING = {"__getitem__", "clone", "contiguous", "detach", "double", "float", "to", "type"}
_KEEPING |= {"type_as", "expand", "expand_as", "flatten", "reshape", "squeeze", "unsqueeze", "view"}
"""The operations that pass on their first argument's values as they are."""
_SELECTING = {"__getitem__", "gather", "index_select", "take", "take_along_dim", "embedding"}
_SELECTING |= {"one_hot"} | {
    f.format(x) for f in ("{}_like", "new_{}") for x in ("zeros", "ones", "full")
}
_SELECTING |= {"new_tensor"}
"""The operations that use an index, or only a shape."""
_COMPARING = {f.format(x) for f in ("{}", "__{}__") for x in ("eq", "ne", "lt", "le", "gt", "ge")}


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _watched(levels: int, misuses: list[str]) -> type[Tensor]:
    """A class for so many level numbers, which adds each operation that misuses them to a list."""

    class Levels(Tensor):
        @classmethod
        def __torch_function__(
            cls, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
        ) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **(kwargs or {}))
                name = getattr(function, "__name__", "")
                if not isinstance(result, Tensor):
                    return result
                if name in _KEEPING and args and isinstance(args[0], cls):
                    return result.as_subclass(cls)
                if name in _COMPARING:
                    numbers = (x for x in _leaves(args) if isinstance(x, int | float))
                    misuses.extend(name for x in numbers if not -1 <= x <= levels)
                elif name in _SELECTING or result.dtype == torch.bool:
                    pass
                elif result.is_floating_point():
                    misuses.append(name)
                else:  # Whole numbers may yet be an index, as 2 * sex + arm is.
                    return result.as_subclass(cls)
                return result.as_subclass(Tensor)

    return Levels


def _may_mislead(labels: tuple) -> bool:
    """Whether labels are other numbers than their level numbers. Two that are coded 1 and 2 make
    an indicator, like any other pair of labels."""
    numbers = all(isinstance(label, int | float) for label in labels)
    return numbers and labels not in (tuple(range(len(labels))), (1, 2))


@torch.no_grad()
def refuse_arithmetic(equation: Equation, model: Model) -> None:
    """Refuse a written mechanism that calculates with level numbers whose labels are numbers."""
    schema = model.schema
    for name, levels in equation.labelled.items():
        node = model.nodes[equation.parents[name].node]
        if not _may_mislead(node.space.labels):
            continue
        misuses: list[str] = []
        watched = equation.example[name].long().as_subclass(_watched(levels, misuses))
        # What fails here has been refused already, or fails only for being watched.
        with seeded(0), unvalidated(), suppress(ModelError):
            equation.run({}, {**equation.example, name: watched})
        if misuses:
            fix = f"read the data with numeric={node.name!r}"
            if node.name not in (*schema.sensitive, *schema.action_names):
                fix = "give the column a numeric type, in place of a Categorical"
            raise ModelError(
                f"The mechanism of {equation.name!r} calculates with {name!r}, whose labels "
                f"{listing(node.space.labels)} reach it as the level numbers 0 to {levels - 1}. "
                f"To get the numbers themselves, {fix}. If they are only labels, index by them, "
                f"as in effect[{name}]."
            )
