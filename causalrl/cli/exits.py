"""How the command ends. A pipeline reads its status, so only a failed audit may give 1."""

import os
import sys
from contextlib import suppress

VERDICTS = {None: 0, "pass": 0, "fail": 1, "inconclusive": 3}
"""The status for each verdict. An audit with no tolerance has none."""
BAD_INPUT = 2
CRASHED = 4
INTERRUPTED = 130
"""As a shell reports the signal for Ctrl-C."""
UNREAD = 141
"""As a shell reports the signal for a pipe whose reader has left."""


def tell(text: str) -> None:
    """Print to standard error. If nobody can read that, the status must still be the right one."""
    with suppress(OSError, ValueError):
        print(text, file=sys.stderr, flush=True)


def drop_unwritten() -> None:
    """Discard output that cannot be written.

    Python flushes once more as it exits, and would make the status 120 if that failed.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except (OSError, ValueError):
            with suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())
