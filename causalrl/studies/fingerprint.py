"""A digest of functions and their settings that is the same in every Python process.

`joblib.hash` knows a function by its name alone, and so would reuse rows after it was edited.
In doubt two things get different digests, which costs only the time to run a row again.
"""

import copyreg
import dis
import io
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, MappingView
from contextlib import suppress
from functools import cached_property, partialmethod
from importlib import util
from operator import attrgetter, call
from pathlib import PurePath
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MethodType,
    ModuleType,
)
from typing import Any

import pandas as pd
import torch

from causalrl.studies.installed import hashed, is_library

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
"""The types whose `repr` says all."""
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_LOOKUPS = {"globals", "eval", "exec"}
"""Code that calls one of these may read any global."""
_WRAPPERS: dict[Any, Callable] = {
    PurePath: str,
    MappingView: list,
    MappingProxyType: dict,
    weakref.ref: call,
    MethodType: attrgetter("__func__", "__self__"),
    staticmethod | classmethod: attrgetter("__func__"),
    property: attrgetter("fget", "fset"),
    cached_property: attrgetter("func"),
    GetSetDescriptorType: attrgetter("__qualname__"),
}
"""The types that stand for something else, and how to get at that."""

Code = set[tuple[str, str]]
"""The names of the user's functions, each with a digest of its code alone."""


class Fingerprint:
    """One pass over all that a value can reach.

    It covers a function's code, defaults and closure, and the user's globals that it reads.
    Comments, line numbers and file names do not count.
    """

    def __init__(self, value: Any) -> None:
        self.libraries: set[str] = set()
        """The installed modules that were met. The digest has only their names."""
        self.texts: set[str] = set()
        """The strings and paths that were met, any of which may name a file."""
        self.code = Code()
        """The user's functions that were met."""
        self._seen: dict[int, tuple[Any, str]] = {}
        self.digest = self._digest(value)

    def _digest(self, value: Any) -> str:
        kind = type(value)
        if kind is str:
            self.texts.add(value)
        if kind in _ATOMS:
            return hashed(value)
        key = id(value)
        if key not in self._seen:
            self._seen[key] = value, "cycle"  # Holding the value keeps its id from being reused.
            parts = list(map(self._digest, self._parts(value)))
            if kind in (set, frozenset):
                parts.sort()
            self._seen[key] = value, hashed(kind.__name__, parts)
        return self._seen[key][1]

    def _is_library(self, module: object) -> bool:
        """Whether a module of this name is installed. If so, it is noted among the `libraries`."""
        if isinstance(module, str) and (module in self.libraries or is_library(module)):
            self.libraries.add(module)
        return module in self.libraries

    def _parts(self, value: Any) -> Any:
        """The values that together determine this one, as an iterable."""
        kind = type(value)
        if kind in (list, tuple, set, frozenset):
            return value
        if kind is dict:
            return value.items()
        for wrapper, unwrap in _WRAPPERS.items():
            if isinstance(value, wrapper):
                return [unwrap(value)]
        match value:
            case FunctionType():
                return self._function(value)
            case CodeType():
                # As bytes, a variable's name is not taken for a file's.
                names = repr((value.co_names, value.co_varnames, value.co_freevars)).encode()
                return value.co_code, value.co_exceptiontable, value.co_consts, names
            case ModuleType():
                return value.__name__, self._is_library(value.__name__) or _globals(vars(value))
            case type():
                return self._class(value)
            case torch.Tensor():
                flat = value.detach().cpu().to_dense().flatten().contiguous()
                return str(value.dtype), tuple(value.shape), flat.view(torch.uint8).numpy()
            case pd.DataFrame() | pd.Series():
                axes = [(axis.tolist(), list(axis.names)) for axis in value.axes]
                return value.to_numpy(), axes, *pd.DataFrame(value).dtypes.items()
        return self._object(value)

    def _function(self, function: FunctionType) -> Iterator[Any]:
        """A function's parts. A library's counts by name, and by what it wraps or was made with."""
        yield function.__defaults__, function.__kwdefaults__, vars(function)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                yield cell.cell_contents
        code = function.__code__
        module = function.__globals__.get("__name__")
        if self._is_library(module):
            yield module, code.co_qualname, code.co_firstlineno
        else:
            self.code.add((f"{module}.{code.co_qualname}", self._digest(code)))
            yield code
            yield from self._read_by(code, function.__globals__)

    def _read_by(self, code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
        """The globals that the code reads and the modules that it imports, inner functions too."""
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for k, step in enumerate(steps):
            if step.opname == "IMPORT_NAME":
                with suppress(ImportError):  # The function may do without it.
                    yield self._imported(steps[k - 2 : k + 1], scope)
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield self._global(step.argval, steps[k + 1 :], scope)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from self._read_by(inner, scope)

    def _global(self, name: str, following: list[dis.Instruction], scope: dict[str, Any]) -> Any:
        """What a name stands for. For `rules.cut`, that is the attribute and not its module."""
        if name not in scope:
            return name in _LOOKUPS and _globals(scope)
        value = scope[name]
        for step in following:
            users = isinstance(value, ModuleType) and not self._is_library(value.__name__)
            if not users or step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                break
            value = vars(value).get(step.argval, value)
        return value

    def _imported(self, statement: list[dis.Instruction], scope: dict[str, Any]) -> Any:
        """What a statement in a function's body imports from the user's modules."""
        level, members, module = (step.argval for step in statement)
        name = util.resolve_name("." * level + module, scope.get("__package__"))
        if self._is_library(name):
            return None
        imported = __import__(name, fromlist=members)  # As the statement itself does.
        return [getattr(imported, member, None) for member in members] if members else imported

    def _class(self, kind: type) -> Iterator[Any]:
        """A class's parts. A library's counts by name."""
        yield kind.__qualname__
        if self._is_library(kind.__module__):
            yield kind.__module__
            return
        yield kind.__bases__, type(kind)
        for name, member in vars(kind).items():
            # Python's own notes on a class come and go, or tell where it was written.
            noted = name.startswith(("__", "_abc"))
            if not noted or callable(member) or isinstance(member, classmethod | partialmethod):
                yield name, member

    def _object(self, value: Any) -> Iterator[Any]:
        """What copying an object would carry, less whatever it has merely cached."""
        kind = type(value)
        yield kind
        is_output = isinstance(value, io.IOBase) and not value.closed and not value.readable()
        if is_output or isinstance(value, _LOCKS):
            return
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:  # What a connection or a generator will give is unknown.
            reduced = (uuid.uuid4().bytes,)
        if isinstance(reduced, str):  # It is copied by name, as under `functools.cache`.
            module = getattr(value, "__module__", None)
            yield reduced, self._is_library(module) and module, getattr(value, "__dict__", None)
            return
        for part in reduced:
            if type(part) is dict:
                part = {
                    name: attribute
                    for name, attribute in part.items()
                    if not isinstance(getattr(kind, str(name), None), cached_property)
                } or None
            yield list(part) if isinstance(part, Iterator) else part


def _globals(scope: dict[str, Any]) -> dict[str, Any]:
    """A module's variables, less Python's own."""
    return {name: value for name, value in sorted(scope.items()) if not name.startswith("__")}
