"""What each of the command's verbs does."""

from __future__ import annotations

import json
import runpy
import sys
import tempfile
from argparse import Namespace
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from causalrl.api import audit as auditing
from causalrl.api.models import load
from causalrl.api.posterior import Posterior
from causalrl.api.results import CARE, Comparison
from causalrl.api.scm import SCM, process
from causalrl.api.training import baselines, check_aims, fqi
from causalrl.api.trees import check_depth, decision_tree
from causalrl.auditing.findings import care_first, has_rewards, is_care, subject_of
from causalrl.cli.exits import VERDICTS, tell
from causalrl.data import Trajectories, atomic, read, read_table, write_table
from causalrl.data.cells import is_number
from causalrl.data.writing import check_destination, guarded
from causalrl.errors import CausalRLError, ModelError, warn
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy
from causalrl.training.capacity import limits_of

_FILE = ("sheet", "dayfirst", "decimal", "encoding")
_ROLES = (
    "id",
    "time",
    "sensitive",
    "states",
    "covariates",
    "action",
    "reward",
    "terminal",
    "layout",
    "weights",
    "cluster",
    "end",
    "unit",
    "window",
    "visits",
    "drop_missing_sensitive",
)


def _some(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}


def _common(arguments: Namespace) -> dict[str, Any]:
    return {"seed": arguments.seed, "progress": False if arguments.quiet else None}


def _effort(arguments: Namespace) -> float:
    """A low effort only thins the audit's simulation."""
    return max(getattr(arguments, "effort", 1.0), 1.0)


def _mapping(arguments: Namespace, name: str) -> Any:
    pairs = getattr(arguments, name)
    if pairs and len(dict(pairs)) < len(pairs):
        raise CausalRLError(f"--{name} gives one name twice. Give each once.")
    return pairs and dict(pairs)


def _values(text: str) -> list[float | str]:
    """A list with commas. What spells a number is one."""
    parts = [part.strip() for part in text.split(",")]
    return [float(part) if is_number(part) else part for part in parts]


def _real(arguments: Namespace) -> dict[str, list[float | str] | None]:
    """Each column of `--real`, with its values if they were listed."""
    real: dict[str, list[float | str] | None] = {}
    for text in arguments.real:
        name, sign, values = text.partition("=")
        earlier = real.get(name, [])
        real[name] = [*earlier, *_values(values)] if sign and earlier is not None else None
    return real


def _read(arguments: Namespace) -> Trajectories:
    step = arguments.step
    with suppress(TypeError, ValueError):
        step = float(step)
    design = {name: _mapping(arguments, name) for name in ("allowed", "stages", "endings")}
    for name, text in (stages := design["stages"] or {}).items():
        with suppress(ValueError):
            stages[name] = [int(part) for part in text.split(",")]
    missing = _mapping(arguments, "missing") or {}
    design["missing"] = {name: _values(codes) for name, codes in missing.items()}
    design["real"] = _real(arguments)
    return read(arguments.file, step=step, **design, **_some(arguments, *_FILE, *_ROLES))


def _model(path: str | None) -> SCM | None:
    if path is None:
        return None
    try:
        with redirect_stdout(sys.stderr):  # Standard output is for results alone.
            scm = runpy.run_path(path).get("scm")
    except (Exception, SystemExit) as error:
        raise ModelError(
            f"The model file {path} failed: {type(error).__name__}: {error}"
        ) from error
    if not isinstance(scm, SCM):
        raise ModelError(f"The model file {path} must define a variable `scm`, a causalrl.SCM.")
    return scm


def _policy(path: str, model: SCM | None) -> Policy:
    policy = load(path, model=model)
    if not isinstance(policy, Policy):
        raise CausalRLError(f"{path} holds a posterior, not a policy. Save one with policy.save.")
    return policy


def _fit(arguments: Namespace, data: Trajectories, scm: SCM | None) -> Posterior:
    declared: dict[str, Any] = {
        name: getattr(arguments, name, []) for name in ("confounders", "affected")
    }
    if scm and any(declared.values()):
        raise CausalRLError(
            "--confounders and --affected are for the default model. In your own, draw the edges."
        )
    return (scm or SCM.default(data, **declared)).fit(
        data, **_some(arguments, "method", "draws"), effort=_effort(arguments), **_common(arguments)
    )


def _capacity(arguments: Namespace, data: Trajectories) -> dict[Any, float] | None:
    if not (given := _mapping(arguments, "capacity")):
        return None
    try:
        shares = {action: float(share) for action, share in given.items()}
    except ValueError as error:
        raise CausalRLError("--capacity gives each action a share, such as visit=0.2.") from error
    limits_of(shares, data.schema)
    return shares


def _trained(
    arguments: Namespace, data: Trajectories, posterior: Posterior, confidence: float, **aims: Any
) -> dict[str, Policy]:
    options = {"gamma": arguments.gamma, "effort": _effort(arguments), **_common(arguments)}
    options["guard"] = not getattr(arguments, "no_guard", False)
    # A policy that plans for a fixed number of decisions must plan for those that are valued.
    options["horizon"] = arguments.horizon if arguments.gamma == 1 or data.schema.horizon else None
    policies = {"fair": fqi(data, posterior, **aims, **options)}
    try:
        policies["confident"] = fqi(data, posterior, confidence=confidence, **options)
    except CausalRLError as error:
        warn(f"The confident policy is left out. {error}")
    return policies | baselines(data, **options)


def _with_companions(
    arguments: Namespace, policies: dict[str, Policy], data: Trajectories
) -> dict[str, Policy]:
    """The subject stays first in the JSON. The table and the report begin with the logged care."""
    if arguments.tree is not None:
        subject = next(iter(policies.values()))
        policies = {**policies, "tree": decision_tree(subject, data, depth=arguments.tree)}
    recorded = not pd.isna(data.taken).all()
    return policies | ({CARE: LoggedCare()} if recorded else {})


def _audit(
    arguments: Namespace, policies: dict[str, Policy], posterior: Posterior, data: Trajectories
) -> Comparison:
    options = _some(arguments, "gamma", "horizon", "tolerance", "effort")
    return auditing.audit(policies, posterior, data, **options, **_common(arguments))


def _person(arguments: Namespace, data: Trajectories) -> Any:
    """The id that `--person` spells."""
    if not isinstance(arguments.person, str):
        return arguments.person
    for id in data.ids.tolist():
        if arguments.person in (str(id), str(id).removesuffix(".0")):
            return id
    raise CausalRLError(f"--person: nobody has the id {arguments.person!r}.")


def _prepare(arguments: Namespace, data: Trajectories) -> None:
    """Refuse now what would otherwise be refused after the long work."""
    auditing.goal_for(data, arguments.gamma, arguments.horizon)
    if arguments.tree is not None:
        check_depth(arguments.tree)
    if _person(arguments, data) is not None and not arguments.out:
        raise CausalRLError("--person adds to the report, so it needs --out.")
    if arguments.out:
        Path(arguments.out).mkdir(parents=True, exist_ok=True)
        _check_writable(Path(arguments.out))


def _check_writable(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise CausalRLError(
            f"Cannot write in the folder {folder}: {error.strerror}. Choose another --out."
        ) from error


def _publish(arguments: Namespace, found: Comparison, record: dict[str, Any], text: str) -> int:
    written = json.dumps(record, indent=2)
    try:
        print(written if arguments.json else text, flush=True)
    finally:  # A reader that leaves early, as `head` does, must not cost the files.
        if arguments.out:
            _write_folder(arguments, found, written)
    return VERDICTS[found[subject_of(found)].verdict]


def _write_folder(arguments: Namespace, found: Comparison, record: str) -> None:
    subject = found[subject_of(found)]
    folder = Path(arguments.out)
    with atomic(folder / "audit.json") as temporary:
        temporary.write_text(record + "\n", encoding="utf-8")
    for name in {"fair", "confident", "tree"} & set(found):
        found[name].policy.save(folder / f"{name}.policy")
    analyses = [subject.noise_sensitivity((0.01, 0.1))]
    if has_rewards(subject) and not is_care(subject):
        analyses.append(subject.confounding_sensitivity())
    person = _person(arguments, subject.context.data)
    found.to_html(folder / "report.html", sensitivity=analyses, person=person)
    tell(f"Wrote {folder / 'report.html'}")


def audit(arguments: Namespace) -> int:
    data, scm = _read(arguments), _model(arguments.model)
    _prepare(arguments, data)
    policies: dict[str, Policy] = {}
    if arguments.policy:
        tree = Path(arguments.out or "", "tree.policy").resolve()
        if arguments.out and arguments.tree and tree == Path(arguments.policy).resolve():
            raise CausalRLError(f"--tree would overwrite {arguments.policy}. Choose another --out.")
        policies["saved"] = _policy(arguments.policy, _model(arguments.policy_model) or scm)
    # A budget is asked of a learnt policy, whose own error then names the missing reward.
    aims = {"budget": arguments.budget, "capacity": _capacity(arguments, data)}
    wanted = data.schema.reward or arguments.budget is not None or aims["capacity"]
    learns = wanted and not (policies or arguments.care_only)
    check_aims(arguments.budget, 0.9, arguments.confidence, None, None)
    if aims["capacity"] and not learns:
        raise CausalRLError("--capacity limits the fair policy, and here none is trained.")
    if arguments.tree is not None and not (learns or policies):
        fix = "Leave out --care-only" if arguments.care_only else "Give --reward or --policy"
        raise CausalRLError(f"--tree imitates the fair or saved policy. {fix}.")
    posterior = _fit(arguments, data, scm)
    if learns:
        policies = _trained(arguments, data, posterior, arguments.confidence, **aims)
    found = _audit(arguments, _with_companions(arguments, policies, data), posterior, data)
    text = f"{repr(data)[1:-1]}\n\n{found!r}{_rules(found)}"
    return _publish(arguments, found, found.to_dict(), text)


def _rules(found: Comparison) -> str:
    return f"\n\n{found['tree'].policy!r}" if "tree" in found else ""


def demo(arguments: Namespace) -> int:
    truth = process("linear", delta=arguments.delta)
    data = truth.simulate(arguments.people, seed=arguments.seed)
    _prepare(arguments, data)
    posterior = _fit(arguments, data, None)
    policies = _with_companions(arguments, _trained(arguments, data, posterior, 0.9), data)
    found, true = (_audit(arguments, policies, model, data) for model in (posterior, truth))
    record, rows = found.to_dict(), {}
    for name, one in care_first(found).items():
        figures = {
            measure: getattr(true[name], measure).mean for measure in ("unfairness", "value")
        }
        record["policies"][name]["true"] = figures
        shares = "/".join(f"{share:.0%}" for share in one.action_shares)
        rows[name] = [
            repr(one.unfairness),
            figures["unfairness"],
            repr(one.value),
            figures["value"],
            shares,
        ]
    table = pd.DataFrame(
        rows.values(), list(rows), ["unfairness", "true", "value", "true", "actions 0/1"]
    )
    text = (
        f"{len(data):,} people from the linear benchmark. Means with 90% intervals, and the "
        "truth.\n\n"
        f"{table.round(3).to_string()}\n\n"
        "Unfairness is the share of decisions that would change with a person's group.\n"
        "Value is the expected discounted reward. The random policy is constant, so trivially fair."
        f"{_rules(found)}"
    )
    verdict = found["fair"].verdict
    return _publish(
        arguments,
        found,
        record,
        text + (f"\nThe fair policy's verdict: {verdict}." if verdict else ""),
    )


def _check_out(arguments: Namespace) -> None:
    if arguments.out:
        check_destination(arguments.out)
        if Path(arguments.out).resolve() == Path(arguments.file).resolve():
            raise CausalRLError(
                f"--out would overwrite the input, {arguments.file}. Choose another name."
            )
        _check_writable(Path(arguments.out).expanduser().resolve().parent)


def _write(table: pd.DataFrame, out: str | None) -> int:
    if out:
        write_table(table, out)
    else:
        guarded(table).to_csv(sys.stdout, index=False)
    return 0


def decide(arguments: Namespace) -> int:
    _check_out(arguments)
    policy = _policy(arguments.policy, _model(arguments.model))
    assert policy.schema is not None
    frame = read_table(arguments.file, policy.schema, **_some(arguments, *_FILE))
    answers = policy.action_probabilities(
        frame, first_visit=arguments.first_visit, real=_real(arguments)
    )
    answers = answers.rename(columns=lambda action: f"p({action})")
    return _write(answers.reset_index(), arguments.out)


def preprocess(arguments: Namespace) -> int:
    _check_out(arguments)
    data = _read(arguments)
    posterior = _fit(arguments, data, _model(arguments.model))
    return _write(
        posterior.fair_table(data, folds=arguments.folds, seed=arguments.seed), arguments.out
    )
