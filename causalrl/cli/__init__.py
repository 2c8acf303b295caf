"""The `causalrl` command. Nothing heavy is imported until its arguments have been parsed."""

import io
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Sequence
from functools import cache

from causalrl.cli import exits, options
from causalrl.cli.advice import with_options
from causalrl.errors import CausalRLError


def _run(arguments: Namespace) -> int:
    """Carry out the verb, and print each of its warnings once."""
    try:
        from causalrl.cli.commands import Command
    except OSError as error:  # A library that will not load is no fault of the input.
        raise ImportError(str(error)) from error

    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a letter of someone's label.
        sys.stdout.reconfigure(encoding="utf-8")
    tell_once = cache(exits.tell)

    def show(warning: Warning | str, *_: object, **__: object) -> None:
        tell_once(with_options(f"warning: {warning}", vars(arguments)))

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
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
        exits.tell(with_options(f"error: {error}", vars(arguments)))
        return exits.BAD_INPUT
    except BaseException:  # A user's mechanism may even call sys.exit.
        exits.tell(f"{traceback.format_exc()}error: the command crashed, and reached no verdict.")
        return exits.CRASHED
    finally:
        exits.drop_unwritten()
