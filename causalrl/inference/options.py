"""What the user asks of a fit."""

from __future__ import annotations

from dataclasses import dataclass

from causalrl.constants.work import MAX_POSTERIOR_DRAWS
from causalrl.errors import CausalRLError, listing

METHODS = ("laplace", "nuts", "svi")


@dataclass
class Sampling:
    """How posterior draws are to be made, with the arguments of `SCM.fit`."""

    draws: int
    """The total. For NUTS it is rounded up, so that the chains are equally long."""
    method: str = "laplace"
    chains: int = 1
    warmup: int = 0
    steps: int = 2
    seed: int = 0
    effort: float = 1.0
    progress: bool | None = False
    depth: int = 8
    """The deepest tree of NUTS."""

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise CausalRLError(f"Unknown method {self.method!r}. Choose from {listing(METHODS)}.")
        if not 1 <= self.draws <= MAX_POSTERIOR_DRAWS:
            raise CausalRLError(f"draws must lie between 1 and 100,000, not {self.draws}.")
        if self.steps < 2 or self.warmup < 0:
            raise CausalRLError("steps must be at least 2, and warmup cannot be negative.")
        if self.method != "nuts":
            self.chains = 1
        elif self.chains < 1 or self.draws < 4 * self.chains:
            raise CausalRLError("NUTS needs at least one chain, and four draws for each chain.")
        self.draws += -self.draws % self.chains
