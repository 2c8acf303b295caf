"""Run the tutorials, and fail if any cell does.

python tutorials/execute.py               # all of them
python tutorials/execute.py 3 budgets     # those whose names hold any of these
python tutorials/execute.py --write       # store the outputs as well
"""

from __future__ import annotations

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

CELL_SECONDS = 600
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
# Python prints a warning's file and line before it, and that line's source after it.
WARNING = re.compile(r"^\S.*?:\d+: (\w*Warning: .*\n)(?:  .*\n)?", re.MULTILINE)
# Importing Pyro says this wherever ipywidgets is not installed.
NO_WIDGETS = re.compile(r"^TqdmWarning: IProgress not found.*\n", re.MULTILINE)


def execute(notebook: nbformat.NotebookNode) -> None:
    # With no folders to search, "python3" is this interpreter and not a kernel of the user's.
    manager = AsyncKernelManager(
        kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[])
    )
    client = NotebookClient(
        notebook, manager, timeout=CELL_SECONDS, record_timing=False, coalesce_streams=True
    )
    with tempfile.TemporaryDirectory() as folder:
        if sys.platform != "win32":  # Talk to the kernel through files, and open no port.
            manager.transport, manager.ip = "ipc", str(Path(folder) / "kernel")
        client.execute(cwd=folder, cleanup_kc=True)


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Remove what belongs to one machine or one run."""
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)
        if cell.cell_type != "code":
            continue
        for output in cell.outputs:
            if output.get("name") == "stderr":
                output.text = NO_WIDGETS.sub("", WARNING.sub(r"\1", output.text))
        cell.outputs = [output for output in cell.outputs if output.get("text") != ""]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="parts of the notebooks' names")
    parser.add_argument("--write", action="store_true", help="store the outputs")
    options = parser.parse_args()

    paths = sorted(Path(__file__).parent.glob("*.ipynb"))
    wanted = [Path(name).name for name in options.names]
    for name in wanted:
        if not any(name in path.name for path in paths):
            parser.error(f"no notebook's name holds {name!r}")

    failed = False
    for path in paths:
        if wanted and not any(name in path.name for name in wanted):
            continue
        notebook, start = nbformat.read(path, as_version=4), time.perf_counter()
        try:
            execute(notebook)
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            print(f"{path.name} failed:\n{error}", file=sys.stderr, flush=True)
            failed = True
            continue
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
        if options.write:
            tidy(notebook)
            nbformat.write(notebook, path)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
