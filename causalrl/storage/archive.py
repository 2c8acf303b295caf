"""The saved file: one safetensors archive whose header holds JSON and a checksum. No pickle."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from causalrl.data import atomic
from causalrl.errors import CausalRLError
from causalrl.storage.migrations import MIGRATIONS

VERSION = len(MIGRATIONS) + 1
_ARRAY = "$array"


def _checksum(content: str, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(content.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def write(tree: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Save nested dicts and lists of JSON values and NumPy arrays."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        arrays[name := str(len(arrays))] = np.array(value, order="C")
        return {_ARRAY: name}

    content = json.dumps(tree, default=set_aside, separators=(",", ":"))
    header = {"format": "causalrl", "version": str(VERSION), "content": content}
    packed = save(arrays, header | {"sha256": _checksum(content, arrays)})
    with atomic(path) as temporary:
        temporary.write_bytes(packed)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The content, in the shape of the present version."""
    if not Path(path).expanduser().is_file():
        raise CausalRLError(f"There is no file {os.fspath(path)}.")
    damaged = f"{os.fspath(path)} is damaged or incomplete, or was not saved by causalrl"
    try:
        with safe_open(Path(path).expanduser(), "numpy") as file:
            header, names = file.metadata() or {}, file.keys()
            arrays = {name: np.array(file.get_tensor(name)) for name in names}
    except (SafetensorError, TypeError) as error:
        raise CausalRLError(f"{damaged} ({error}). Copy or save it again.") from error
    version = header.get("version", "")
    if header.get("format") != "causalrl" or not version.isdecimal() or int(version) < 1:
        raise CausalRLError(f"{damaged}. Copy or save it again.")
    if int(version) > VERSION:
        raise CausalRLError(
            f"{os.fspath(path)} has format version {version}, newer than the {VERSION} that this "
            "release reads. Upgrade causalrl-scm."
        )
    if header.get("sha256") != _checksum(header.get("content", ""), arrays):
        raise CausalRLError(f"{damaged}: it was altered after saving. Copy or save it again.")
    tree = json.loads(
        header["content"], object_hook=lambda x: arrays[x[_ARRAY]] if _ARRAY in x else x
    )
    for migrate in MIGRATIONS[int(version) - 1 :]:
        migrate(tree)
    return tree
