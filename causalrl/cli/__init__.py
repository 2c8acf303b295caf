"""The `causalrl` command. Nothing heavy is imported until its arguments have been parsed."""

import io
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Sequence
from functools import cache

from causalrl.cli import exits, options
from causalrl.errors import CausalRLError

_FLAGS = {
    "with first_visit=True": "with --first-visit",
    "with real='": "with --real '",
    "pass guard=False": "pass --no-guard",
}
"""Advice in the library's errors, and the same for a user of the command."""


def _run(arguments: Namespace) -> int:
    """Carry out the verb, and print each of its warnings once."""
    try:
        from causalrl.cli.commands import Command
    except OSError as error:  # A library that will not load is no fault of the input.
        raise ImportError(str(error)) from error

    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a letter of someone's label.
        sys.stdout.reconfigure(encoding="utf-8")
    tell_once = cache(exits.tell)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell_once(f"warning: {message}")
        verdict = getattr(Command(**vars(arguments)), arguments.command)()
    if sys.stdout:
        sys.stdout.flush()
    return exits.VERDICTS[verdict]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is the verb's, or that for the way in which it was cut short."""
    arguments = options.parser().parse_args(argv)
    try:
        return _run(arguments)
    except BrokenPipeError:
        return exits.UNREAD
    except KeyboardInterrupt:
        return exits.INTERRUPTED
    except (CausalRLError, OSError) as error:
        message = f"error: {error}"
        for keyword, flag in _FLAGS.items():
            message = message.replace(keyword, flag)
        exits.tell(message)
        return exits.BAD_INPUT
    except BaseException:  # A user's mechanism may even call sys.exit.
        exits.tell(f"{traceback.format_exc()}error: the command crashed, and reached no verdict.")
        return exits.CRASHED
    finally:
        exits.drop_unwritten()
