"""The `causalrl` command's arguments. Nothing heavy is imported until one has been chosen."""

from __future__ import annotations

import argparse
import io
import sys
import warnings
from collections.abc import Sequence

from causalrl.cli.exits import status_of, tell

_EXITS = """exit status: 0 when done; with --tolerance, 0 only if the subject passes, 1 if it
fails and 3 if the audit is inconclusive; 2 for bad input; 4 for a crash. The subject is the fair or
saved policy, or the logged care if there is no other."""


def _file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a CSV, TSV, Parquet, Excel, Stata, SAS or SPSS file")
    group = parser.add_argument_group("reading the file")
    group.add_argument("--sheet", help="the sheet of an Excel file")
    group.add_argument(
        "--dayfirst", action=argparse.BooleanOptionalAction, help="read 03/04 as 3 April, or not"
    )
    group.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, if it is ambiguous"
    )
    group.add_argument("--encoding", default="utf-8-sig", help="of a text file (default: UTF-8)")


def _pair(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not sign or value.startswith("=") or name.endswith(("<", ">", "!")):
        raise argparse.ArgumentTypeError(f"{text!r} must start with a name and '='")
    return name.strip(), value.strip()


def _columns(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("columns")
    group.add_argument("--id", help="the person")
    group.add_argument("--time", help="the step or date (default: the order of the rows)")
    group.add_argument(
        "--sensitive", nargs="+", required=True, metavar="NAME", help="the attributes"
    )
    group.add_argument(
        "--states", nargs="+", required=True, metavar="NAME", help="what a policy sees"
    )
    group.add_argument(
        "--covariates", nargs="+", default=[], metavar="NAME", help="fixed at baseline"
    )
    group.add_argument(
        "--confounders",
        nargs="+",
        default=[],
        metavar="NAME",
        help="covariates that go with the group, which does not move them",
    )
    group.add_argument(
        "--affected", nargs="+", default=[], metavar="NAME", help="covariates that the group moves"
    )
    group.add_argument("--action", help="the decision")
    group.add_argument("--reward", help="what followed it; higher is better")
    group.add_argument("--terminal", help="true where the step ended the process")
    group.add_argument(
        "--layout",
        choices=["decision", "outcome", "wide"],
        default="decision",
        help=(
            "a row holds a state and the action taken on it (default), an action and its outcome, "
            "or all of a person's stages"
        ),
    )
    group.add_argument("--weights", help="sampling weights")
    group.add_argument("--cluster", help="the site")
    group.add_argument("--end", help="the time at which follow-up ended")
    group.add_argument(
        "--drop-missing-sensitive", action="store_true", help="leave out people with no attribute"
    )
    group.add_argument(
        "--missing",
        nargs="+",
        action="extend",
        type=_pair,
        metavar="COLUMN=CODES",
        help="the codes that mean a blank, such as pain=-999,99",
    )
    _real(group)
    group = parser.add_argument_group("the study's design")
    group.add_argument("--visits", nargs="+", metavar="TIME", help="the values of --time, in order")
    group.add_argument(
        "--step", help="the time between decisions, such as 2 or '1 week'; or 'irregular'"
    )
    group.add_argument("--unit", help="of time, for irregular dates, such as '1 week'")
    group.add_argument(
        "--window",
        choices=["nearest", "first", "last", "mean"],
        help="put visits at the nearest step, and merge those that share one by this rule",
    )
    for flag, form, purpose in [
        ("--allowed", "ACTION=CONDITION", "where an action exists, such as 'treat=age < 70'"),
        ("--stages", "COLUMN=STEPS", "where a column exists, such as x=1,2 or x=all or y=last"),
        ("--endings", "LABEL=VALUE", "kinds of ending in --terminal, and what each is worth"),
    ]:
        group.add_argument(flag, nargs="+", action="extend", type=_pair, metavar=form, help=purpose)


def _fitting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--method", choices=["laplace", "nuts", "svi"], default="laplace", help="of inference"
    )
    parser.add_argument("--draws", type=int, help="from the posterior")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same result")
    parser.add_argument("--quiet", action="store_true", help="show no progress bars")


def _auditing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gamma", type=float, help="the discount (default: 0.9 from one visit to the next)"
    )
    parser.add_argument(
        "--horizon",
        type=int,
        help="the decisions that value counts (default: the most that anyone faced)",
    )
    parser.add_argument(
        "--tolerance", type=float, help="the unfairness that a verdict allows, such as 0.05"
    )
    parser.add_argument(
        "--effort",
        type=float,
        default=1.0,
        help="scales the simulation, and lifts shortcuts (default: 1)",
    )
    parser.add_argument(
        "--out", metavar="DIR", help="write report.html, audit.json and the fair policy there"
    )
    parser.add_argument(
        "--person",
        nargs="?",
        const=True,
        metavar="ID",
        help="show this person's records in the report (default ID: the most affected)",
    )
    parser.add_argument(
        "--tree", type=int, metavar="DEPTH", help="also audit a decision tree of the subject"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def _assurances(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--first-visit",
        action="store_true",
        help="each person's first row in the file is their first visit",
    )
    _real(parser)


def _real(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--real",
        nargs="+",
        action="extend",
        default=[],
        metavar="COLUMN[=VALUES]",
        help="values that look like slips or codes but are real, such as cost or age=99,101",
    )


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="causalrl", description="Learn and audit counterfactually fair policies."
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, purpose: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, help=purpose, description=purpose.capitalize() + ".", epilog=epilog
        )

    audit = command(
        "audit",
        "audit the logged care and, given a reward, four policies trained on the file",
        _EXITS,
    )
    demo = command("demo", "do the same on simulated data, next to the true figures", _EXITS)
    decide = command("decide", "give a saved policy's action probabilities for each row of a file")
    preprocess = command("preprocess", "write the table of fair states and rewards")
    decide.add_argument("policy", help="a saved policy")
    _assurances(decide)
    for one in (audit, decide, preprocess):
        _file(one)
        one.add_argument(
            "--model", metavar="FILE", help="a Python file, which is run, that defines `scm`"
        )
    for one in (audit, preprocess):
        _columns(one)
    for one in (audit, demo, preprocess):
        _fitting(one)
    for one in (audit, demo):
        _auditing(one)
    subject = audit.add_mutually_exclusive_group()
    subject.add_argument("--policy", metavar="FILE", help="audit this saved policy, and train none")
    subject.add_argument(
        "--care-only", action="store_true", help="audit the logged care alone, as with no --reward"
    )
    subject.add_argument(
        "--budget", type=float, help="train the fair policy to this unfairness, at 90%%"
    )
    audit.add_argument(
        "--capacity",
        nargs="+",
        action="extend",
        type=_pair,
        metavar="ACTION=SHARE",
        help="the most that the fair policy may give an action, such as visit=0.2",
    )
    audit.add_argument(
        "--confidence",
        type=float,
        default=0.9,
        help="how sure of a gain the confident policy must be (default: 0.9)",
    )
    audit.add_argument(
        "--no-guard",
        action="store_true",
        help="let the policies take actions of which the records say nothing",
    )
    audit.add_argument(
        "--policy-model", metavar="FILE", help="the saved policy's own model, if --model is another"
    )
    demo.add_argument("--people", type=int, default=500, help="how many to simulate (default: 500)")
    demo.add_argument("--delta", type=float, default=1.0, help="the strength of the group's effect")
    preprocess.add_argument("--folds", type=int, help="cross-fit with this many folds")
    for one in (decide, preprocess):
        one.add_argument(
            "--out",
            metavar="FILE",
            help="a .csv, .tsv, .parquet or .xlsx file (default: print CSV)",
        )
    return top


def _run(arguments: argparse.Namespace) -> int:
    try:
        from causalrl.cli import commands
    except OSError as error:  # A library that will not load is no fault of the input.
        raise ImportError(str(error)) from error

    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a letter of someone's label.
        sys.stdout.reconfigure(encoding="utf-8")
    said: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in said:
            said.add(str(message))
            tell(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show
        return getattr(commands, arguments.command)(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    return status_of(lambda: _run(arguments))
