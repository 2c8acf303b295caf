"""Refusing a mechanism that would take level numbers for the numbers that they stand for.

Doses of 0, 25, 50 and 200 that were read as labels reach a mechanism as 0, 1, 2 and 3. It may index
by those, and compare them. To find anything else, it is run once while their use is watched.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from causalrl.errors import ModelError, listing
from causalrl.model.equation import Equation
from causalrl.model.handlers import seeded, unvalidated
from causalrl.model.model import Model

_KEEPING = {
    "__getitem__",
    "as_tensor",
    "clone",
    "contiguous",
    "detach",
    "double",
    "float",
    "tensor",
}
_KEEPING |= {"to", "type", "type_as", "expand", "expand_as", "flatten", "reshape", "squeeze"}
_KEEPING |= {"unsqueeze", "view", "long", "int"}
"""The operations that pass on their first argument's values as they are."""
_SELECTING = {"__getitem__", "gather", "index_select", "take", "take_along_dim", "embedding"}
_SELECTING |= {"one_hot", "new_tensor"}
_SELECTING |= {f.format(x) for f in ("{}_like", "new_{}") for x in ("zeros", "ones", "full")}
"""The operations that use an index, or only a shape."""
_COMPARING = {f.format(x) for f in ("{}", "__{}__") for x in ("eq", "ne", "lt", "le", "gt", "ge")}
_BANDING = {"isin", "bucketize", "searchsorted", "floor_divide", "__floordiv__"}
_ESCAPING = {"numpy", "__array__", "tolist"}
"""The operations after which the values cannot be watched."""


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def _among(value: Any, tensors: list[Tensor]) -> bool:
    return any(value is tensor for tensor in tensors)


class _Watch(TorchFunctionMode):
    """Follows a tensor of level numbers through a mechanism, and notes any misuse of it."""

    def __init__(self, levels: Tensor, labels: tuple) -> None:
        super().__init__()
        self.labels = labels
        self.copies = [levels]
        self.indices: list[Tensor] = []
        """Whole numbers that were made of them, which may yet be an index, as 2 * sex + arm is."""
        self.misused = False

    def _means_a_label(self, function: Callable, name: str, other: Any, first: bool) -> bool:
        """Whether what the level numbers are compared with may be meant for their labels."""
        count = len(self.labels)
        if isinstance(other, Tensor):
            return bool(((other < 0) | (other > count - 1)).any())
        if not isinstance(other, int | float):
            return False
        if name not in _COMPARING:
            return not 0 <= other <= count - 1
        readings = torch.tensor(self.labels), torch.arange(count)
        as_labels, as_levels = (function(*(x, other)[:: 1 if first else -1]) for x in readings)
        near_a_label = any(abs(label - other) < 1 for label in self.labels)
        return not as_labels.equal(as_levels) and (near_a_label or not 0 <= other <= count - 1)

    def __torch_function__(
        self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "")
        given = [*_leaves([*args, *(kwargs or {}).values()])]
        if not any(_among(x, self.copies + self.indices) for x in given):
            return result
        first = _among(given[0], self.copies)
        if name in _ESCAPING:
            self.misused = True
        elif name == "broadcast_tensors":
            pairs = zip(given, result, strict=True)
            copies = [new for old, new in pairs if _among(old, self.copies)]
            self.copies += copies
            # A distribution does this to its parameters.
            self.misused |= any(x.is_floating_point() for x in copies)
        elif name in _KEEPING and first:
            self.copies.append(result)
        elif name in _KEEPING and _among(given[0], self.indices):
            self.indices.append(result)
        elif name not in _SELECTING | _KEEPING:
            if name in _COMPARING | _BANDING and any(_among(x, self.copies) for x in given):
                others = (x for x in given if not _among(x, self.copies))
                self.misused |= any(self._means_a_label(function, name, x, first) for x in others)
            for made in _leaves(result):
                if isinstance(made, Tensor) and made.dtype != torch.bool:
                    self.misused |= made.is_floating_point()
                    self.indices.append(made)
        return result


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
        watched = equation.example[name].long().clone()
        watch = _Watch(watched, node.space.labels)
        # What fails here has been refused already.
        with seeded(0), unvalidated(), suppress(ModelError), watch:
            equation.run({}, {**equation.example, name: watched})
        if watch.misused:
            fix = f"read the data with numeric={node.name!r}"
            if node.name not in (*schema.sensitive, *schema.action_names):
                fix = "give the column a numeric type, in place of a Categorical"
            raise ModelError(
                f"The mechanism of {equation.name!r} calculates with {name!r}, whose labels "
                f"{listing(node.space.labels)} reach it as the level numbers 0 to {levels - 1}. "
                f"To get the numbers themselves, {fix}. If they are only labels, index by them, "
                f"as in effect[{name}]."
            )
