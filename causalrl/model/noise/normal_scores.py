"""Normal scores: the common scale of all noise, kept accurate in both tails."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

FARTHEST = 37.0
"""The normal score beyond which a float64 tail probability underflows."""
_ASYMPTOTIC = -30.0
"""The normal score below which log Φ comes from the expansion of Mills' ratio."""


def normal_cdf(score: Tensor) -> Tensor:
    """Φ, by way of `erfc`, because `erf` rounds the lower tail to zero."""
    return 0.5 * torch.erfc(score * -math.sqrt(0.5))


def from_tails(below: Tensor, above: Tensor) -> Tensor:
    """The score with these tail probabilities, read from the smaller, which has the digits."""
    return torch.special.ndtri(torch.minimum(below, above)) * torch.where(below < above, 1, -1)


def to_exponential(score: Tensor) -> Tensor:
    """-log Φ(score), which is standard exponential."""
    tail = normal_cdf(-score.abs())
    return torch.where(score < 0, -tail.log(), -torch.log1p(-tail))


def from_exponential(time: Tensor) -> Tensor:
    """The inverse of `to_exponential`."""
    return from_tails(torch.exp(-time), -torch.expm1(-time))


def _lower_tail(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The interval, mirrored if need be to lie mostly below zero, and the sign that did it."""
    mirror = lower > -upper
    return (
        torch.where(mirror, -upper, lower),
        torch.where(mirror, -lower, upper),
        torch.where(mirror, -1, 1),
    )


def between(lower: Tensor, upper: Tensor, fresh: Tensor) -> Tensor:
    """Turn a standard normal draw into one truncated to (lower, upper)."""
    lower, upper, sign = _lower_tail(lower, upper)
    start = normal_cdf(lower)
    inside = torch.special.ndtri(start + normal_cdf(fresh * sign) * (normal_cdf(upper) - start))
    # Out where Φ underflows, all the mass sits against the nearer end.
    return torch.where(upper < -FARTHEST, upper.clamp(min=-1e6) - 1e-6, inside) * sign


def log_interval_probability(lower: Tensor, upper: Tensor) -> Tensor:
    """log(Φ(upper) - Φ(lower)), for finite ends."""
    lower, upper, _ = _lower_tail(lower, upper)
    top = log_cdf(upper)
    return top + torch.log(-torch.expm1((log_cdf(lower) - top).clamp(max=-1e-300)))


def log_cdf(score: Tensor) -> Tensor:
    """log Φ. Unlike torch's own, it has a rule for `vmap`."""
    near = normal_cdf(score.clamp(min=_ASYMPTOTIC)).log()
    far = score.clamp(max=_ASYMPTOTIC)
    mills = -(far**2 + math.log(math.tau)) / 2 - torch.log(-far) - far**-2
    return torch.where(score > _ASYMPTOTIC, near, mills)


class _Elementwise(torch.autograd.Function):
    """A NumPy function as a torch operation that has no gradient, and that `vmap` can batch."""

    @staticmethod
    def forward(function: Callable[..., np.ndarray], *tensors: Tensor) -> Tensor:
        with np.errstate(all="ignore"):
            return torch.as_tensor(function(*(tensor.detach().numpy() for tensor in tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, dims: Any, function: Any, *tensors: Tensor) -> tuple[Tensor, int]:
        stacked = [
            tensor[None] if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(tensors, dims[1:], strict=True)
        ]
        return elementwise(function, *stacked), 0


def elementwise(function: Callable[..., np.ndarray], *tensors: Tensor) -> Tensor:
    """Apply a NumPy function of broadcast float64 arrays, also under `torch.vmap`."""
    return _Elementwise.apply(function, *torch.broadcast_tensors(*(t.double() for t in tensors)))


class _Everywhere(torch.autograd.Function):
    """`Tensor.all`, taken over the draws that `vmap` hides as well."""

    @staticmethod
    def forward(holds: Tensor) -> Tensor:
        return holds.all()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, dims: Any, holds: Tensor) -> tuple[Tensor, None]:
        return _Everywhere.apply(holds), None


def everywhere(holds: Tensor) -> bool:
    """Whether a condition holds in all rows and draws. It lets a loop end under `torch.vmap`."""
    return bool(_Everywhere.apply(holds))
