"""Names and labels that netCDF and Zarr can hold."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from causalrl._runtime.names import apart
from causalrl.errors import listing, warn

# A slash of either kind starts a group. A name that ArviZ's own engine takes, such as %fat, stays.
_FORBIDDEN = re.compile(r"[/\\\x00-\x1f\x7f\ud800-\udfff]| $|^$")
_RESERVED = re.compile(r"^(?=__|zarr\.json$|_nc4_non_coord_)")
_LONGEST = 240  # In bytes. The limit is 255, and telling names apart takes a few.


def _name(name: str) -> str:
    name = _RESERVED.sub("x", _FORBIDDEN.sub("_", unicodedata.normalize("NFC", name)))
    return name.encode()[:_LONGEST].decode(errors="ignore").rstrip(" ")


def _label(label: Any) -> str:
    return str(label).replace("\0", r"\x00").encode(errors="backslashreplace").decode()


def _changes(given: Iterable[Any], spelt: Callable[[Any], str]) -> dict[Any, str]:
    """New spellings for those that need one. The others keep theirs, and no two become one."""
    spellings = {x: spelt(x) for x in given}
    taken, changes = {new for old, new in spellings.items() if new == old}, {}
    for old, new in spellings.items():
        if new != old:
            changes[old] = apart(new, taken)
            taken.add(changes[old])
    return changes


def _relabelled(group: xr.Dataset) -> xr.Dataset:
    """An axis holds one type, so labels of mixed or unusual types become text."""
    for name, axis in group.coords.items():
        if axis.dtype.kind in "OU" and (
            changes := _changes(labels := axis.values.tolist(), _label)
        ):
            group = group.assign_coords({name: np.array([changes.get(x, x) for x in labels])})
    return group


def storable(groups: Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """The groups, renamed alike. What was renamed has its own name as the attribute `long_name`."""
    changes = _changes((name for group in groups.values() for name in group.variables), _name)
    found = {}
    for title, group in groups.items():
        own = {old: new for old, new in changes.items() if old in group.variables}
        found[title] = _relabelled(group).rename(own)
        for old, new in own.items():
            found[title][new].attrs["long_name"] = _label(old)
    if changes:
        warn(
            f"netCDF and Zarr cannot hold {listing(changes, 3)}, so the export has "
            f"{listing(changes.values(), 3)}. Each has its own name in attrs['long_name']."
        )
    return found
