"""Names and labels that netCDF and Zarr can hold."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from causalrl._runtime.names import apart
from causalrl.errors import listing, warn

_FORBIDDEN = re.compile(r"[/\\\x00-\x1f\x7f\ud800-\udfff]| $|^$")
"""A slash of either kind starts a group. A name that ArviZ's engine takes, such as %fat, stays."""
_RESERVED = re.compile(r"^(?=__|zarr\.json$|_nc4_non_coord_)")
"""The starts of names that the formats keep for themselves."""
_LONGEST = 240
"""The bytes in a name. The limit is 255, and telling names apart takes a few."""


def _name(name: str) -> str:
    name = _RESERVED.sub("x", _FORBIDDEN.sub("_", unicodedata.normalize("NFC", name)))
    return name.encode()[:_LONGEST].decode(errors="ignore").rstrip(" ")


def _label(label: Any) -> str:
    """An axis holds one type, so labels of mixed or unusual types become text."""
    return str(label).replace("\0", r"\x00").encode(errors="backslashreplace").decode()


def _changes(given: list[Any], spelt: Callable[[Any], str]) -> dict[Any, str]:
    """New spellings for those that need one. The others keep theirs, and no two become one."""
    taken = {old for old in given if spelt(old) == old}
    changes = {}
    for old in given:
        if spelt(old) != old and old not in changes:
            changes[old] = apart(spelt(old), taken)
            taken.add(changes[old])
    return changes


def storable(groups: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, xr.Dataset]]:
    """Each group's title, and its variables as a dataset, with all the groups renamed alike.

    What was renamed has its own name as the attribute `long_name`.
    """
    datasets = list(map(xr.Dataset, groups.values()))
    renames = _changes([name for dataset in datasets for name in dataset.variables], _name)
    if renames:
        warn(
            f"netCDF and Zarr cannot hold {listing(renames, 3)}, so the export has "
            f"{listing(renames.values(), 3)}. Each has its own name in attrs['long_name']."
        )
    for title, dataset in zip(groups, datasets, strict=True):
        for name, axis in list(dataset.coords.items()):
            labels = axis.values.tolist()
            if axis.dtype.kind in "OU" and (changes := _changes(labels, _label)):
                dataset[name] = np.array([changes.get(label, label) for label in labels])
        own = {old: new for old, new in renames.items() if old in dataset.variables}
        for old in own:
            dataset[old].attrs["long_name"] = _label(old)
        yield title, dataset.rename(own)
