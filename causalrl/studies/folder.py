"""A study's saved rows, each under a name that stands for all that it was computed from."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from causalrl.data import atomic
from causalrl.errors import CausalRLError
from causalrl.studies.fingerprint import Fingerprint
from causalrl.studies.installed import PACKAGE_CODE, hashed, releases

Row = dict[str, Any]
FIGURES = ("unfairness", "deployed_unfairness", "value")


class Source(Fingerprint):
    """A process or a method, with the libraries, environment variables and files that it may read.

    Any text that it holds may name a file, alone or as a folder and a name in it.
    """

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        variables = sorted(item for item in os.environ.items() if item[0] in self.texts)
        self.digest = hashed(self.digest, PACKAGE_CODE, releases(self.libraries), variables)
        names = {os.path.expanduser(text) for text in self.texts if "\0" not in text}
        folders = filter(os.path.isdir, names)
        names |= {os.path.join(folder, name.lstrip("/\\")) for folder in folders for name in names}
        self.files = {}
        """Each file's `_stamp` and checksum."""
        for name in filter(os.path.isfile, names):
            with suppress(OSError), open(name, "rb") as file:
                self.files[name] = _stamp(name), hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(name: str) -> tuple[int, int] | None:
    """A file's size and the time of its last change, if it exists."""
    with suppress(OSError):
        status = os.stat(name)
        return status.st_size, status.st_mtime_ns
    return None


def study_folder(path: str | os.PathLike[str]) -> Path:
    """The folder for a study's rows, which is made if need be."""
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CausalRLError(f"path must be a folder, and {folder} cannot be: {error}") from error
    return folder


class SavedRow:
    """The file for one replicate, whether or not it has been run."""

    def __init__(self, folder: Path, process: Source, method: Source, settings: tuple) -> None:
        self._path = folder / f"{hashed(process.digest, method.digest, settings)[:32]}.json"
        self._files = process.files | method.files
        self.code = process.code | method.code

    def load(self) -> Row | None:
        """The row, unless it is absent or damaged, or a file that it read has changed."""
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            saved = json.loads(self._path.read_bytes())
            inputs = saved["inputs"]
            if all(inputs.get(name, now) == now for name, (_, now) in self._files.items()):
                figures = {name: float(saved[name]) for name in FIGURES}
                return figures | {"warnings": saved["warnings"]}
        return None

    def save(self, row: Row) -> None:
        """Write the row, with the checksums of the files that it may have read."""
        # A file that has changed while the study ran is its output, as a log is.
        inputs = {
            name: checksum
            for name, (stamp, checksum) in self._files.items()
            if stamp == _stamp(name)
        }
        with atomic(self._path) as temporary:
            temporary.write_text(json.dumps(row | {"inputs": inputs}, default=str), "utf-8")
