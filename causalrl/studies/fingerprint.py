"""A digest of functions and their settings that is the same in every Python process.

`joblib.hash` knows a function by its name alone, and so would reuse rows after it was edited.
"""

from __future__ import annotations

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from numbers import Number
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import torch

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def fingerprint(value: Any, stand_in: Callable[[Any], Any] = lambda value: value) -> str:
    """It covers a function's code, defaults and closure, and the user's globals that it reads.

    Installed libraries count by name. Comments, line numbers and file names do not count. Each
    object that is met counts as its `stand_in`.
    """
    seen: dict[int, tuple[Any, str]] = {}

    def digest(value: Any) -> str:
        if value is None or isinstance(value, Number | str | bytes):
            return hashlib.sha256(repr(value).encode()).hexdigest()
        if id(value) not in seen:
            seen[id(value)] = value, "cycle"  # Holding the value keeps its id from being reused.
            shown = stand_in(value)
            parts = [type(shown).__name__, *map(digest, _parts(shown))]
            text = " ".join(sorted(parts) if isinstance(shown, set | frozenset) else parts)
            seen[id(value)] = value, hashlib.sha256(text.encode()).hexdigest()
        return seen[id(value)][1]

    return digest(value)


def _is_library(module: str | None) -> bool:
    root = (module or "").partition(".")[0]
    if root == "causalrl" or root in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return root != "__main__" and file.startswith(_INSTALLED)


def _names(code: CodeType, *, attributes: bool) -> set[str]:
    """The global names, or the attributes, that code and the functions inside it read."""
    kinds = ("LOAD_ATTR", "LOAD_METHOD") if attributes else ("LOAD_GLOBAL", "LOAD_NAME")
    own = {op.argval for op in dis.get_instructions(code) if op.opname in kinds}
    inner = (_names(x, attributes=attributes) for x in code.co_consts if isinstance(x, CodeType))
    return own.union(*inner)


def _function(function: FunctionType) -> Iterator[Any]:
    code, scope = function.__code__, function.__globals__
    read = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            read.append(cell.cell_contents)
    if _is_library(scope.get("__name__")):
        yield function.__module__, function.__qualname__
    else:
        yield code, function.__defaults__, function.__kwdefaults__
        read += [scope[name] for name in sorted(_names(code, attributes=False) & set(scope))]
    for value in read:
        yield value
        if isinstance(value, ModuleType) and not _is_library(value.__name__):
            yield [vars(value).get(name) for name in sorted(_names(code, attributes=True))]


def _object(value: Any) -> Iterator[Any]:
    """What copying an object would carry, less whatever it has merely cached."""
    yield type(value)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # A lock, a file or a connection holds no settings.
        return
    for part in [reduced] if isinstance(reduced, str) else reduced:
        if isinstance(part, dict):
            cached = (isinstance(getattr(type(value), str(k), 0), cached_property) for k in part)
            part = {k: x for (k, x), skip in zip(part.items(), cached, strict=True) if not skip}
        yield list(part) if isinstance(part, Iterator) else part


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        yield from _function(value)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_consts, value.co_names, value.co_varnames
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, type):
        yield value.__qualname__
        if not _is_library(value.__module__):
            yield value.__bases__
            for name, member in vars(value).items():
                if isinstance(member, FunctionType) or not name.startswith(("__", "_abc")):
                    yield name, member
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property | cached_property):
        yield value.fget if isinstance(value, property) else value.func
    elif isinstance(value, torch.Tensor):
        yield value.detach().cpu().numpy()
    elif isinstance(value, pd.DataFrame | pd.Series):
        yield value.to_numpy(), [axis.tolist() for axis in value.axes]
    elif isinstance(value, np.ndarray):
        plain = value.tolist() if value.dtype.hasobject else value.tobytes()
        yield value.dtype.str, value.shape, plain
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple | set | frozenset):
        yield from value
    else:
        yield from _object(value)
