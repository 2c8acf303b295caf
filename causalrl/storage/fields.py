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
from typing import Any, NamedTuple, TypeVar

from causalrl.data import Clock, Column, Schema
from causalrl.data.schema import in_use

T = TypeVar("T")

Content = dict[str, Any]
"""One object of a file: JSON values and arrays, by key."""


class Format(NamedTuple):
    """How one class is saved. `saved_as` describes the fields."""

    attributes: dict[str, str]
    parts: dict[str, Any]
    marker: str | None = None


FORMATS: dict[Any, Format] = {}
"""The saved classes. A subclass comes after its base."""


def saved_as(keys: str, marker: str | None = None, **parts: Any) -> Callable[[T], T]:
    """A class decorator that enters a dataclass in the table, with its base's keys and these.

    Args:
        keys: The keys in the file, between spaces. `key=attribute` saves an attribute under
            another name, and `*=attribute` puts that attribute's own keys among these.
        marker: The key that tells this class from others which may be in the same place.
        parts: For each attribute that is more than plain data, what `restore` makes of it.
    """

    def register(kind: Any) -> Any:
        base = FORMATS.get(kind.__base__, Format({}, {}))
        entries = [entry.split("=") for entry in keys.split()]
        attributes = {entry[0]: entry[-1] for entry in entries}
        FORMATS[kind] = Format(base.attributes | attributes, base.parts | parts, marker)
        return kind

    return register


@singledispatch
def plain(value: Any) -> Any:
    """An object's saved attributes by key, one level deep. `archive.write` goes into its parts."""
    attributes = FORMATS[type(value)].attributes
    saved = {key: getattr(value, name) for key, name in attributes.items()}
    return plain(saved.pop("*")) | saved if "*" in saved else saved


def restore(kind: Any, saved: Any, /, **given: Any) -> Any:
    """The object that was saved. Lists become tuples, and an absent key leaves the default.

    Args:
        kind: A saved class, or a base or a union of several, among which the markers choose; a
            function of `saved` and `given`; or None, for plain data.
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
    marked = [cls for cls in FORMATS if FORMATS[cls].marker in saved and issubclass(cls, kind)]
    kind = marked[-1] if marked else kind
    attributes, parts, _ = FORMATS[kind]
    saved = saved | {"*": saved}
    values = {
        name: restore(parts.get(name), saved[key], **given)
        for key, name in attributes.items()
        if key in saved
    }
    values |= {field.name: given[field.name] for field in fields(kind) if field.name in given}
    return kind(**values)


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
