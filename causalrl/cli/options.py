"""The command's verbs and options. An option has the name of the keyword that it is passed to."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from typing import Any

_EXITS = """exit status: 0 when done; with --tolerance, 0 only if the subject passes, 1 if it
fails and 3 if the audit is inconclusive; 2 for bad input; 4 for a crash. The subject is the fair or
saved policy, or the logged care if there is no other."""


def _pair(text: str) -> tuple[str, str]:
    """`NAME=VALUE`, as its two sides. A comparison such as `age>=70` is not one."""
    name, sign, value = text.partition("=")
    if not sign or value.startswith("=") or name.endswith(("<", ">", "!")):
        raise ArgumentTypeError(f"{text!r} must start with a name and '='")
    return name.strip(), value.strip()


# The kinds of option, as keywords of `add_argument`.
_NAMES = {"nargs": "+", "default": []}
_LIST = {**_NAMES, "action": "extend"}
_PAIRS = {**_LIST, "type": _pair}

_REAL = (
    "--real COLUMN[=VALUES]",
    "values that look like slips or codes but are real, such as cost or age=99,101",
)


def _adding_to(group: Any) -> Callable[..., None]:
    """A function that adds an option to a parser or a group, given its usage and its help.

    The usage is the flag, and then the name of its value if that is not the flag's own.
    """

    def add(usage: str, purpose: str, **kind: Any) -> None:
        flag, _, value = usage.partition(" ")
        if value:
            kind["metavar"] = value
        group.add_argument(flag, help=purpose, **kind)

    return add


def _file(verb: ArgumentParser) -> None:
    """Add the options that say what to read."""
    add = _adding_to(verb)
    add("file", "a CSV, TSV, Parquet, Excel, Stata, SAS or SPSS file")
    add("--model FILE", "a Python file, which is run, that defines `scm`")
    add = _adding_to(verb.add_argument_group("reading the file"))
    add("--sheet", "the sheet of an Excel file")
    add("--dayfirst", "read 03/04 as 3 April, or not", action=BooleanOptionalAction)
    add("--decimal MARK", "the decimal mark, if it is ambiguous", choices=[".", ","])
    add("--encoding", "of a text file (default: UTF-8)", default="utf-8-sig")


def _study(verb: ArgumentParser) -> None:
    """Add the options that say what to read, the columns' roles and the study's design."""
    _file(verb)
    add = _adding_to(verb.add_argument_group("columns"))
    add("--id", "the person")
    add("--time", "the step or date (default: the order of the rows)")
    add("--sensitive NAME", "the attributes", **_NAMES, required=True)
    add("--states NAME", "what a policy sees; there may be none", nargs="*", required=True)
    add("--covariates NAME", "fixed at baseline", **_NAMES)
    add("--context NAME", "changes over time, but not with the group or the action", **_NAMES)
    add("--score", "a recorded score, which is then what is audited")
    add(
        "--confounders NAME",
        "covariates that go with the group, which does not move them",
        **_NAMES,
    )
    add("--affected NAME", "covariates that the group moves", **_NAMES)
    add("--action NAME", "the decision, or several treatments that are given together", nargs="+")
    add("--numeric NAME", "the action or attributes that are quantities, as a dose is", **_NAMES)
    add("--worlds NAME=VALUES", "at which a numeric attribute is compared, as age=30,70", **_PAIRS)
    add("--reward", "what followed it")
    add("--lower-is-better", "the reward is a harm", action="store_true")
    add("--terminal", "true where the step ended the process")
    add(
        "--layout",
        "a row holds a state and the action taken on it (default), an action and its outcome, "
        "or all of a person's stages",
        choices=["decision", "outcome", "wide"],
        default="decision",
    )
    add("--weights", "sampling weights")
    add("--cluster", "the site")
    add("--end", "the time at which follow-up ended")
    add("--drop-missing-sensitive", "leave out people with no attribute", action="store_true")
    add("--missing COLUMN=CODES", "the codes that mean a blank, such as pain=-999,99", **_PAIRS)
    add(*_REAL, **_LIST)
    add = _adding_to(verb.add_argument_group("the study's design"))
    add("--randomised", "the actions were assigned by chance", action="store_true")
    add("--visits TIME", "the values of --time, in order", nargs="+")
    add("--step", "the time between decisions, such as 2 or '1 week'; or 'irregular'")
    add("--unit", "of time, for irregular dates, such as '1 week'")
    add(
        "--window",
        "put visits at the nearest step, and merge those that share one by this rule",
        choices=["nearest", "first", "last", "mean"],
    )
    add("--allowed ACTION=CONDITION", "where an action exists, such as 'treat=age < 70'", **_PAIRS)
    add(
        "--stages COLUMN=STEPS", "where a column exists, such as x=1,2 or x=all or y=last", **_PAIRS
    )
    add("--endings LABEL=VALUE", "kinds of ending in --terminal, and what each is worth", **_PAIRS)


def _fitting(verb: ArgumentParser) -> None:
    add = _adding_to(verb)
    add("--method", "of inference", choices=["laplace", "nuts", "svi"], default="laplace")
    add("--draws", "from the posterior", type=int)
    add("--seed", "the same seed gives the same result", type=int, default=0)
    add("--quiet", "show no progress bars", dest="progress", action="store_false", default=None)


def _auditing(verb: ArgumentParser) -> None:
    """Add the options of the fit, of the audit and of what it writes."""
    _fitting(verb)
    verb.epilog = _EXITS
    add = _adding_to(verb)
    add("--gamma", "the discount (default: 0.9 from one visit to the next)", type=float)
    add(
        "--horizon",
        "the decisions that value counts (default: the most that anyone faced)",
        type=int,
    )
    add("--tolerance", "the unfairness that a verdict allows, such as 0.05", type=float)
    add(
        "--effort",
        "scales the simulation, and lifts shortcuts (default: 1)",
        type=float,
        default=1.0,
    )
    add("--out DIR", "write report.html, audit.json and the fair policy there")
    add(
        "--person ID",
        "show this person's records in the report (default ID: the most affected)",
        nargs="?",
        const=True,
    )
    add("--tree DEPTH", "also audit a decision tree of the subject", type=int)
    add("--json", "print one JSON object", action="store_true")


def parser() -> ArgumentParser:
    """The parser of the whole command. The verb is stored as `command`."""
    top = ArgumentParser("causalrl", description="Learn and audit counterfactually fair policies.")
    verbs = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    table = "--out FILE", "a .csv, .tsv, .parquet or .xlsx file (default: print CSV)"

    def new_verb(name: str, purpose: str) -> tuple[ArgumentParser, Callable[..., None]]:
        verb = verbs.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        return verb, _adding_to(verb)

    verb, add = new_verb(
        "audit", "audit the logged care and, given a reward, four policies trained on the file"
    )
    _study(verb)
    _auditing(verb)
    add("--among CONDITION", "audit the people whose first row meets it, such as 'age >= 65'")
    add("--doses DOSE", "the candidates for a numeric action", nargs="+", type=float)
    add("--margin", "the largest move of a dose that does not count as a change", type=float)
    add("--thresholds SCORE", "at which --score flags (default: deciles)", nargs="+", type=float)
    add(
        "--misrecorded SHARE",
        "also try these shares of wrongly recorded groups, such as 0.05",
        **_NAMES,
        type=float,
    )
    either = _adding_to(verb.add_mutually_exclusive_group())
    either("--policy FILE", "audit this saved policy, and train none")
    either("--care-only", "audit the logged care alone, as with no --reward", action="store_true")
    either("--budget", "train the fair policy to this unfairness, at 90%%", type=float)
    add(
        "--capacity ACTION=SHARE",
        "the most that the fair policy may give an action, such as visit=0.2",
        **_PAIRS,
    )
    add(
        "--confidence",
        "how sure of a gain the confident policy must be (default: 0.9)",
        type=float,
        default=0.9,
    )
    add(
        "--no-guard",
        "let the policies take actions of which the records say nothing",
        dest="guard",
        action="store_false",
    )
    add("--policy-model FILE", "the saved policy's own model, if --model is another")

    verb, add = new_verb("demo", "do the same on simulated data, next to the true figures")
    _auditing(verb)
    verb.set_defaults(confidence=0.9)
    add("--people", "how many to simulate (default: 500)", type=int, default=500)
    add("--delta", "the strength of the group's effect", type=float, default=1.0)

    verb, add = new_verb(
        "decide", "give a saved policy's action probabilities for each row of a file"
    )
    add("policy", "a saved policy")
    add(
        "--first-visit",
        "each person's first row in the file is their first visit",
        action="store_true",
    )
    add(*_REAL, **_LIST)
    _file(verb)
    add(*table)

    verb, add = new_verb("preprocess", "write the table of fair states and rewards")
    _study(verb)
    _fitting(verb)
    add("--folds", "cross-fit with this many folds", type=int)
    add(*table)
    return top
