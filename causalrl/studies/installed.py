"""Which code a study runs besides the user's own: the package's, and that of its libraries."""

import hashlib
import re
import site
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path
from typing import Any

_LIBRARY_FOLDERS = (
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
    *(folder for folder in site.getsitepackages() if folder.endswith("-packages")),
    site.getusersitepackages(),
)


def hashed(*values: object) -> str:
    """The SHA-256 digest of values whose `repr` says all about them."""
    return hashlib.sha256(repr(values).encode()).hexdigest()


def _source_digest(folder: Path) -> str:
    """The digest of the names and the text of a folder's Python files."""
    # An editor's lock may be a link to nowhere.
    files = filter(Path.is_file, folder.rglob("*.py"))
    return hashed(sorted((x.relative_to(folder).parts, x.read_text("utf-8")) for x in files))


PACKAGE_CODE = _source_digest(Path(__file__).parents[1])
"""Taken on import, so that it describes the code that runs even if the files change later."""


def is_library(module: str) -> bool:
    """Whether a module is installed, and not one of the user's files. It is not imported."""
    root = module.partition(".")[0]
    if root in ("causalrl", "__main__"):
        return root == "causalrl"
    places = _places(module) or _places(root)
    if not places:
        return root in sys.stdlib_module_names
    return all(place.startswith(_LIBRARY_FOLDERS) for place in places)


def _places(name: str) -> Any:
    """The file of a module in a list, the folders of a namespace package, or something false."""
    if name in sys.modules:
        module = getattr(sys.modules[name], "__dict__", {})
        return [module["__file__"]] if module.get("__file__") else module.get("__path__")
    spec = name.isidentifier() and util.find_spec(name)
    return spec and ([spec.origin] if spec.has_location else spec.submodule_search_locations)


def releases(modules: Iterable[str]) -> list[tuple[str, Any]]:
    """The releases of Python, of the package, of these modules, and of all that they require.

    A release is a version with the checksums of its code, since a user's own package may be
    installed again, edited, under the same version.
    """
    owners = metadata.packages_distributions()
    pending = ["causalrl-scm"]
    for module in modules:
        pending += owners.get(module.partition(".")[0], ())
    known: dict[str, Any] = {"python": sys.version}
    while pending:
        name = re.split(r"[^\w.-]", pending.pop())[0]  # Without the versions that are required.
        if name in known:
            continue
        with suppress(metadata.PackageNotFoundError):  # It is required only on another platform.
            distribution = metadata.distribution(name)
            listed = (distribution.read_text("RECORD") or "").splitlines()
            code = sorted(line for line in listed if ".py," in line and not line.startswith(".."))
            known[name] = metadata.version(name), code
            pending += [x for x in distribution.requires or () if not re.search("extra *==", x)]
    return sorted(known.items())
