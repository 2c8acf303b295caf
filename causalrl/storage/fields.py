"""The codec between objects and a file's content, driven by one table of the saved classes.

A file holds only keys and values. Which class a value becomes is fixed by the table, so nothing
that a file names is imported or run, and classes and attributes can be renamed without changing
the format.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from functools import singledispatch
from inspect import isfunction
from typing import Any, TypeVar

from causalrl.data import Clock, Column, Schema
from causalrl.data.schema import in_use

T = TypeVar("T")

Content = dict[str, Any]
"""One object of a file: JSON values and arrays, by key."""


KEYS: dict[Any, dict[str, str]] = {}
"""For each saved class, the attribute that each key in a file stands for. Bases come first."""

PARTS: dict[Any, Content] = {}
"""For each saved class, what `restore` makes of the attributes that are more than plain data."""


def saved_as(keys: str, **parts: Any) -> Callable[[T], T]:
    """A class decorator that enters a dataclass in the table, with its base's keys and these.

    Args:
        keys: The keys in the file, between spaces. `key=attribute` saves an attribute under
            another name, and `*=attribute` puts that attribute's own keys among these.
        parts: By attribute, the `kind` to `restore`, for those that are more than plain data.
    """

    def register(kind: Any) -> Any:
        entries = [entry.split("=") for entry in keys.split()]
        KEYS[kind] = KEYS.get(kind.__base__, {}) | {entry[0]: entry[-1] for entry in entries}
        PARTS[kind] = PARTS.get(kind.__base__, {}) | parts
        return kind

    return register


@singledispatch
def plain(value: Any) -> Any:
    """An object's saved attributes by key, one level deep. `archive.write` goes into its parts."""
    saved = {key: getattr(value, name) for key, name in KEYS[type(value)].items()}
    return plain(saved.pop("*")) | saved if "*" in saved else saved


def restore(kind: Any, saved: Any, /, **given: Any) -> Any:
    """The object that was saved. Lists become tuples, and an absent key leaves the default.

    Args:
        kind: A saved class, or a base or a union of several; a function of `saved` and `given`; or
            None, for plain data. Among classes, the one that has the most of the saved keys is
            taken, and a base before its subclass.
        saved: What the file holds for one such object, or for a list of them.
        given: Values that are built already. Each goes to every object, at any depth, that has a
            field of its name.
    """
    if saved is not None and isfunction(kind):
        return kind(saved, given)
    if isinstance(saved, list):
        return tuple(restore(kind, part, **given) for part in saved)
    if saved is None or kind is None:
        return saved
    candidates = [cls for cls in KEYS if issubclass(cls, kind)]
    kind = max(candidates, key=lambda cls: len(KEYS[cls].keys() & saved))
    saved = saved | {"*": saved}
    values = {
        name: restore(PARTS[kind].get(name), saved[key], **given)
        for key, name in KEYS[kind].items()
        if key in saved
    }
    values |= {field.name: given[field.name] for field in fields(kind) if field.name in given}
    return kind(**values)


def restore_each(kind: Any, saved: Content) -> Content:
    """`restore`, for each value of a dict whose keys are the user's names."""
    return {name: restore(kind, part) for name, part in saved.items()}


def schema_to_dict(schema: Schema) -> Content:
    """A schema as JSON values, less the fields of later designs that the study does not use.

    It needs no entry in the table: the digest of the data already fixes its fields' names.
    """
    columns = [in_use(column) for column in schema.columns.values()]
    return in_use(schema) | {"clock": in_use(schema.clock), "columns": columns}


def schema_from_dict(saved: Content) -> Schema:
    """The inverse of `schema_to_dict`."""
    columns = {column["name"]: Column(**column) for column in saved["columns"]}
    values: Content = saved | {"clock": Clock(**saved["clock"]), "columns": columns}
    return Schema(**values)
