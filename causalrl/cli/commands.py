"""What each of the command's verbs does."""

import json
import runpy
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import pandas as pd

from causalrl.api.audit import audit, goal_for
from causalrl.api.models import load
from causalrl.api.plain import records_of
from causalrl.api.posterior import Posterior
from causalrl.api.processes import process
from causalrl.api.results import CARE, Comparison, written
from causalrl.api.scm import SCM
from causalrl.api.scores import ScoreAudit, audit_score
from causalrl.api.training import baselines, check_aims, fqi
from causalrl.api.trees import check_depth, decision_tree
from causalrl.auditing.findings import behaviour_first, has_rewards, is_behaviour, subject_of
from causalrl.auditing.sensitivity import check_misrecorded
from causalrl.cli.advice import with_options
from causalrl.cli.exits import tell
from causalrl.data import Trajectories, read, read_table, write_table
from causalrl.data.cells import is_number
from causalrl.data.subgroup import Subgroup
from causalrl.data.writing import check_destination, guarded
from causalrl.errors import CausalRLError, ModelError, warn
from causalrl.policies.behaviour import LoggedCare
from causalrl.policies.protocol import Policy
from causalrl.report.disclosure import refuse_few_left_out
from causalrl.training.capacity import limits_of

_OF_POLICIES: tuple[str, ...] = (
    "policy",
    "care_only",
    "budget",
    "capacity",
    "tree",
    "person",
    "misrecorded",
)
_OF_POLICIES += "doses", "margin"
"""The options that cannot go with a score."""


def _values(text: str) -> list[float | str]:
    """A list with commas. What spells a number is one."""
    return [float(part) if is_number(part) else part for part in map(str.strip, text.split(","))]


def _steps(text: str) -> list[int] | str:
    """A list of steps with commas, or else a word such as `all`."""
    try:
        return list(map(int, text.split(",")))
    except ValueError:
        return text


def _share(text: str) -> float:
    try:
        return float(text)
    except ValueError as error:
        raise CausalRLError("--capacity gives each action a share, such as visit=0.2.") from error


def _model(path: str | None) -> SCM | None:
    """Run a model file, if there is one, and take its `scm`."""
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


def _check_writable(folder: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise CausalRLError(
            f"Cannot write in the folder {folder}: {error.strerror}. Choose another --out."
        ) from error


def _same_file(one: str, other: str) -> bool:
    return Path(one).resolve() == Path(other).resolve()


def _tree_rules(audits: Comparison) -> str:
    return f"\n\n{audits['tree'].policy!r}" if "tree" in audits else ""


class Command(Namespace):
    """The parsed options, with a method for each verb, which returns its verdict if any."""

    data: Trajectories
    """The records, once they have been read or simulated."""

    # What the verbs that lack these options go by.
    effort = 1.0
    confounders = affected = ()
    misrecorded: Sequence[float] = ()

    def audit(self) -> str | None:
        """Audit the logged care, beside a saved policy or those that are trained on the file."""
        self._read()
        scm = _model(self.model)
        if self.score:
            return self._audit_score(scm)
        if self.thresholds:
            raise CausalRLError("--thresholds are for a score. Name its column with --score.")
        self._check_audit()
        policies = {}
        if self.policy:
            if self.out and self.tree and _same_file(f"{self.out}/tree.policy", self.policy):
                raise CausalRLError(f"--tree would overwrite {self.policy}. Choose another --out.")
            policies["saved"] = self._saved_policy(_model(self.policy_model) or scm)
        capacity = self.capacity = self._mapping("capacity", _share)
        schema = self.data.schema.with_doses(self.doses, self.margin)
        if capacity:
            limits_of(capacity, schema)
        # A budget is asked of a learnt policy, whose own error then names the missing reward.
        wanted = self.data.schema.reward or self.budget is not None or capacity
        learns = wanted and not (policies or self.care_only)
        check_aims(self.budget, 0.9, self.confidence, None, None)
        if capacity and not learns:
            raise CausalRLError("--capacity limits the fair policy, and here none is trained.")
        if self.tree is not None and not (learns or policies):
            fix = "Leave out --care-only" if self.care_only else "Give --reward or --policy"
            raise CausalRLError(f"--tree imitates the fair or saved policy. {fix}.")
        posterior = self._fit(scm)
        if learns:
            policies = self._train(posterior)
        (audits,) = self._audits(policies, posterior)
        return self._publish(audits, audits.to_dict(), self._text(audits) + _tree_rules(audits))

    def _audit_score(self, scm: SCM | None) -> str | None:
        """Audit the recorded score, and no policy."""
        for option in _OF_POLICIES:
            given = getattr(self, option)
            if given is not None and given is not False and given != []:  # 0 is given.
                raise CausalRLError(
                    f"--{option.replace('_', '-')} is for the audit of a policy. Leave out that, "
                    "or --score."
                )
        self._check_output()
        result = self._call(audit_score, self.score, self._fit(scm), self.data)
        self._write(result.to_dict(), self._text(result), result.to_html)
        return result.verdict

    def _text(self, result: Comparison | ScoreAudit) -> str:
        """The data in a line, and then the result, whose advice names the command's options."""
        printed = with_options(repr(result), vars(self))
        return f"{repr(self.data)[1:-1]}\n\n{printed} --json prints them."

    def demo(self) -> str | None:
        """Train and audit on the linear benchmark, and show the true figures too."""
        truth = process("linear", delta=self.delta)
        self.data = truth.simulate(self.people, seed=self.seed)
        self._check_audit()
        posterior = self._fit(None)
        audits, true_audits = self._audits(self._train(posterior), posterior, truth)
        record = audits.to_dict()
        table = pd.DataFrame(columns=["unfairness", "true", "value", "true", "actions 0/1"])
        for name, estimated in behaviour_first(audits).items():
            true = record["policies"][name]["true"] = {}
            row = []
            for measure in "unfairness", "value":
                true[measure] = getattr(true_audits[name], measure).mean
                row += [repr(getattr(estimated, measure)), true[measure]]
            table.loc[name] = [*row, "/".join(map("{:.0%}".format, estimated.action_shares))]
        text = (
            f"{len(self.data):,} people from the linear benchmark. Means with 90% intervals, and "
            f"the truth.\n\n{table.round(3).to_string()}\n\n"
            "Unfairness is the share of decisions that would change with a person's group.\n"
            "Value is the expected discounted reward; higher is better. The random policy is "
            f"constant, so trivially fair.{_tree_rules(audits)}"
        )
        if self.tolerance is not None:
            text += f"\nThe fair policy's verdict: {audits['fair'].verdict}."
        return self._publish(audits, record, text)

    def decide(self) -> None:
        """Write a saved policy's action probabilities for each row of the file."""
        self._check_table()
        policy = self._saved_policy(_model(self.model))
        frame = self._call(read_table, self.file, policy.schema)
        answers = policy.action_probabilities(
            frame, first_visit=self.first_visit, real=self._real()
        )
        answers.columns = answers.columns.to_flat_index()
        self._write_table(answers.rename(columns="p({})".format).reset_index())

    def preprocess(self) -> None:
        """Write the table of fair states and rewards."""
        self._check_table()
        self._read()
        posterior = self._fit(_model(self.model))
        self._write_table(self._call(posterior.fair_table, self.data))

    def _call(self, function: Callable[..., Any], *arguments: Any, **overrides: Any) -> Any:
        """Call a function with each option that has the name of one of its keyword-only ones."""
        options = {
            name: getattr(self, name)
            for name, parameter in signature(function).parameters.items()
            if name in self and parameter.kind is parameter.KEYWORD_ONLY
        }
        return function(*arguments, **options | overrides)

    def _mapping(self, option: str, convert: Callable[[str], Any] = str) -> dict[str, Any] | None:
        """An option that was given as `NAME=VALUE` pairs, with each value converted."""
        pairs = getattr(self, option)
        if len(dict(pairs)) < len(pairs):
            raise CausalRLError(f"--{option} gives one name twice. Give each once.")
        return {name: convert(text) for name, text in pairs} or None

    def _real(self) -> dict[str, Any]:
        """Each column of `--real`, with a list of its values, or None for all of them."""
        real: dict[str, Any] = {}
        for text in self.real:
            name, sign, values = text.partition("=")
            earlier = real.get(name, [])
            real[name] = earlier + _values(values) if sign and earlier is not None else None
        return real

    def _read(self) -> None:
        """Read the `data` from the file."""
        with suppress(TypeError, ValueError):
            self.step: Any = float(self.step)
        self.data = self._call(
            read,
            self.file,
            worlds=self._mapping("worlds", _values),
            allowed=self._mapping("allowed"),
            stages=self._mapping("stages", _steps),
            endings=self._mapping("endings"),
            missing=self._mapping("missing", _values),
            real=self._real(),
        )

    def _saved_policy(self, model: SCM | None) -> Policy:
        policy = load(self.policy, model=model)
        if not isinstance(policy, Policy):
            raise CausalRLError(
                f"{self.policy} holds a posterior, not a policy. Save one with policy.save."
            )
        return policy

    def _fit(self, scm: SCM | None) -> Posterior:
        """Fit the user's model, or else the default one. A low effort only thins the audit."""
        if scm and (self.confounders or self.affected):
            raise CausalRLError(
                "--confounders and --affected are for the default model. In your own, draw the "
                "edges."
            )
        scm = scm or self._call(SCM.default, self.data)
        return self._call(scm.fit, self.data, effort=max(self.effort, 1.0))

    def _train(self, posterior: Posterior) -> dict[str, Policy]:
        """The fair policy, the confident one and the baselines.

        `--budget` and `--capacity` are for the first alone, and `--confidence` for the second.
        """
        # A policy that plans for a fixed number of decisions must plan for those that are valued.
        horizon = self.horizon if self.gamma == 1 or self.data.schema.horizon else None
        train = partial(self._call, horizon=horizon, effort=max(self.effort, 1.0))
        policies = {"fair": train(fqi, self.data, posterior, confidence=None)}
        try:
            policies["confident"] = train(fqi, self.data, posterior, capacity=None, budget=None)
        except CausalRLError as error:
            warn(f"The confident policy is left out. {error}")
        return policies | train(baselines, self.data)

    def _audits(self, policies: dict[str, Policy], *models: Posterior) -> list[Comparison]:
        """Audit the policies in each model, with any tree and the logged care after them."""
        if self.tree is not None:
            subject = next(iter(policies.values()))
            policies["tree"] = decision_tree(subject, self.data, depth=self.tree)
        if pd.notna(self.data.taken).any():
            policies[CARE] = LoggedCare()
        return [self._call(audit, policies, model, self.data) for model in models]

    def _check_audit(self) -> None:
        """Refuse now what would otherwise be refused after the long work."""
        goal_for(self.data, self.gamma, self.horizon)
        if self.tree is not None:
            check_depth(self.tree)
        if self._person() is not None and not self.out:
            raise CausalRLError("--person adds to the report, so it needs --out.")
        check_misrecorded(self.misrecorded)
        self._check_output()

    def _check_output(self) -> None:
        """Refuse a subgroup that cannot be shown, and a folder that cannot be written."""
        if getattr(self, "among", None) is not None:
            subgroup = Subgroup.of(self.data, self.among)
            if self.out:
                refuse_few_left_out(subgroup)
        if self.out:
            Path(self.out).mkdir(parents=True, exist_ok=True)
            _check_writable(Path(self.out))

    def _person(self) -> Any:
        """The id that `--person` spells, True for the most affected person, or None."""
        if not isinstance(self.person, str):
            return self.person
        for id in self.data.ids.tolist():
            if self.person in (str(id), str(id).removesuffix(".0")):
                return id
        raise CausalRLError(f"--person: nobody has the id {self.person!r}.")

    def _write(self, record: dict[str, Any], text: str, report: Callable[[Path], Any]) -> None:
        """Print the text or the record, and write the folder, whose page `report` makes."""
        dumped = json.dumps(record, indent=2)
        try:
            print(dumped if self.json else text, flush=True)
        finally:  # A reader that leaves early, as `head` does, must not cost the files.
            if self.out:
                written(dumped + "\n", Path(self.out, "audit.json"))
                page = Path(self.out, "report.html")
                report(page)
                tell(f"Wrote {page}")

    def _publish(self, audits: Comparison, record: dict[str, Any], text: str) -> str | None:
        """`_write` for policies, which also saves the learnt ones. Gives the subject's verdict."""
        subject = audits[subject_of(audits)]
        asked = [subject.misrecording_sensitivity(self.misrecorded)] if self.misrecorded else []
        for analysis in asked:
            record["misrecording"] = records_of(analysis.table)
            text += f"\n{analysis.conclusion}"

        def report(page: Path) -> None:
            for name in {"fair", "confident", "tree"} & set(audits):
                audits[name].policy.save(page.with_name(f"{name}.policy"))
            analyses = [subject.noise_sensitivity((0.01, 0.1)), *asked]
            confoundable = not (is_behaviour(subject) or self.data.schema.randomised)
            if has_rewards(subject) and confoundable:
                analyses.append(subject.confounding_sensitivity())
            audits.to_html(page, sensitivity=analyses, person=self._person())

        self._write(record, text, report)
        return subject.verdict

    def _check_table(self) -> None:
        """Refuse an `--out` that a table cannot be written to, before the long work."""
        if self.out:
            check_destination(self.out)
            if _same_file(self.out, self.file):
                raise CausalRLError(
                    f"--out would overwrite the input, {self.file}. Choose another name."
                )
            _check_writable(Path(self.out).expanduser().resolve().parent)

    def _write_table(self, table: pd.DataFrame) -> None:
        if self.out:
            write_table(table, self.out)
        else:
            guarded(table).to_csv(sys.stdout, index=False)
