"""The saved file: one safetensors archive whose header holds JSON and a checksum. No pickle."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from causalrl.data import atomic
from causalrl.errors import CausalRLError
from causalrl.storage.fields import Content, plain
from causalrl.storage.migrations import MIGRATIONS

FilePath = str | os.PathLike[str]

VERSION = len(MIGRATIONS) + 1
"""The version of the format that is written."""

_ARRAY = "$array"
"""In the JSON, `{"$array": name}` stands for the tensor of that name."""


def _checksum(text: str, arrays: Content) -> str:
    """SHA-256 of the JSON, and then of each array's name, type, shape and bytes."""
    digest = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def write(content: Content, path: FilePath) -> None:
    """Save nested dicts and lists of JSON values, arrays, and objects of the saved classes.

    An older file at the path is replaced only once the new one is whole.
    """
    arrays: Content = {}

    def as_json(value: Any) -> Any:
        if is_dataclass(value):
            return plain(value)
        if isinstance(value, np.generic):
            return value.item()
        name = str(len(arrays))
        arrays[name] = np.asarray(value, order="C")
        return {_ARRAY: name}

    text = json.dumps(content, default=as_json, separators=(",", ":"))
    header = {
        "format": "causalrl",
        "version": str(VERSION),
        "content": text,
        "sha256": _checksum(text, arrays),
    }
    with atomic(path) as temporary:
        temporary.write_bytes(save(arrays, header))


def read(path: FilePath) -> Content:
    """A file's content as plain data, in the shape of the present version."""
    shown = os.fspath(path)
    path = Path(path).expanduser()
    if not path.is_file():
        raise CausalRLError(f"There is no file {shown}.")
    damaged = f"{shown} is damaged or incomplete, or was not saved by causalrl"
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            arrays = {name: np.array(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, TypeError) as error:
        raise CausalRLError(f"{damaged} ({error}). Copy or save it again.") from error
    stated = header.get("version", "")
    version = int(stated) if stated.isdecimal() else 0
    if header.get("format") != "causalrl" or not version:
        raise CausalRLError(f"{damaged}. Copy or save it again.")
    if version > VERSION:
        raise CausalRLError(
            f"{shown} has format version {version}, newer than the {VERSION} that this "
            "release reads. Upgrade causalrl-scm."
        )
    text = header.get("content", "")
    if header.get("sha256") != _checksum(text, arrays):
        raise CausalRLError(f"{damaged}: it was altered after saving. Copy or save it again.")
    content = json.loads(text, object_hook=lambda x: arrays[x[_ARRAY]] if _ARRAY in x else x)
    for migrate in MIGRATIONS[version - 1 :]:
        migrate(content)
    return content
