"""Random studies that draw on every keyword of `read`, and the whole workflow on one of them.

`python tests/random_designs.py 0 500` runs those seeds, and says how each ended.
"""

import json
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import causalrl
from causalrl.data import write_table

NAMES = ["Screening", "Baseline", "Early", "Middle", "Late", "End", "Follow-up"]


class Study:
    """A long table and its keywords. Each method draws one part of the design."""

    def __init__(self, seed):
        self.rng = np.random.default_rng([seed, 23])
        self.people = int(self.rng.integers(70, 130))
        self.steps = self.pick(1, 2, 3, 3, 4, 4, 5, 7)
        self.layout = self.pick("decision", "decision", "decision", "outcome", "wide")
        if self.steps == 1:
            self.layout = "decision"
        self.person, self.step = np.divmod(np.arange(self.people * self.steps), self.steps)
        self.frame = pd.DataFrame({"id": self.person, "t": self.step})
        self.keywords = {"id": "id", "time": "t", "action": "a", "layout": self.layout}
        self.keywords |= {"stages": {}, "missing": {}, "real": {}}
        self.baseline()
        self.states()
        self.actions()
        self.outcomes()
        self.declarations()
        self.quantities(np.random.default_rng([seed, 29]))
        self.blanks()
        if self.layout == "wide":
            self.widen()
        else:
            self.times()

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def rows(self, probability):
        return self.rng.random(len(self.frame)) < probability

    def each(self, *labels):
        return self.rng.choice(labels, self.people)[self.person]

    def baseline(self):
        frame, keywords = self.frame, self.keywords
        frame["g"] = self.each(*self.pick((0, 1), ("é", "b"), ("x", "y", "z")))
        keywords["sensitive"] = ["g"]
        if self.chance(0.15):
            frame["sex"] = self.each("f", "m")
            keywords["sensitive"] += ["sex"]
        if self.chance(0.1):
            frame["g"] = frame.g.mask(self.person < 3)
            keywords["drop_missing_sensitive"] = True
        for keyword, name, labels in [
            ("covariates", "age", range(30, 80)),
            ("weights", "w", (0.5, 1, 2.5)),
            ("cluster", "site", "pqrstu"),
        ]:
            if self.chance(0.25):
                frame[name] = self.each(*labels)
                keywords[keyword] = name

    def states(self):
        frame, rng = self.frame, self.rng
        frame["x"] = (rng.normal(size=len(frame)) + self.each(-0.5, 0.5)).round(3)
        self.keywords["states"] = ["x"]
        if self.chance(0.4):
            kinds = rng.integers(2, size=len(frame)), rng.poisson(2, len(frame))
            frame["z"] = self.pick(*kinds, rng.choice(["low", "mid", "top"], len(frame)))
            self.keywords["states"] += ["z"]
            if self.steps > 1 and self.chance(0.4):
                frame["z"] = frame.z.where(self.pick(self.step == 0, self.step > 0))

    def actions(self):
        frame, keywords = self.frame, self.keywords
        labels = self.pick((0, 1), ("no", "yes"), ("low", "mid", "high"))
        action = pd.Series(self.rng.choice(labels, len(frame)), dtype=object)
        decides = self.pick(*["always"] * 4, "kept", "first", "some") if self.steps > 1 else None
        if decides == "kept":
            action[:] = self.each(*labels)
            keywords["stages"] |= {"a": "once"} if self.chance(0.5) else {}
        elif decides in ("first", "some"):
            stages = (
                [0] if decides == "first" else sorted(set(self.rng.integers(self.steps, size=3)))
            )
            action = action.where(np.isin(self.step, stages))
            keywords["stages"] |= {"a": list(map(int, stages))} if self.chance(0.6) else {}
        frame["a"] = action
        self.treated = (action == labels[1]).to_numpy()
        if self.chance(0.35):
            conditions = ["x > -1", f"a_prev != {labels[1]!r}"][: 1 + (self.steps > 1)]
            conditions += ["age < 70 or x > 0"] * ("age" in frame)
            keywords["allowed"] = {labels[1]: self.pick(*conditions)}

    def outcomes(self):
        frame, keywords, rng = self.frame, self.keywords, self.rng
        frame["r"] = (self.treated * frame.x + rng.normal(size=len(frame))).round(3)
        keywords["reward"] = "r"
        kind = self.pick("plain", "plain", "final", "event", "terminal", "endings", "survival")
        ends = self.rows(0.2)
        after = pd.Series(ends).groupby(self.person).cumsum().to_numpy() > ends
        if kind == "final":
            last = self.steps - 1 - (self.layout == "outcome")
            frame["r"] = frame.r.where(self.step == last, self.pick(np.nan, 0))
        elif kind == "event":
            frame["r"] = ends * 1
        elif kind == "terminal":
            frame["dead"] = ends
            keywords["terminal"] = "dead"
        elif kind == "endings":
            frame["dead"] = np.where(ends, rng.choice(["died", "cured"], len(frame)), "on")
            keywords |= {"terminal": "dead", "endings": {"died": -2, "cured": 1}}
            keywords["reward"] = self.pick("r", None)
        elif kind == "survival" and self.layout == "decision":
            lasted = rng.exponential(4, self.people)[self.person] * (1 + self.treated[0])
            closes = self.pick(self.steps, self.steps + 2.3)
            frame["until"] = self.pick(np.ceil, np.asarray)(np.minimum(lasted, closes))
            frame["dead"] = lasted < closes
            keywords |= {"terminal": "dead", "end": "until", "reward": None}
            after = self.step > frame.until
        elif self.layout == "outcome" and self.chance(0.4):
            keywords["reward"] = "x"
        self.kept = ~after if kind == "event" or "terminal" in keywords else after | True

    def declarations(self):
        frame, keywords = self.frame, self.keywords
        usual, self.rng = self.rng, self.rng.spawn(1)[0]
        if self.chance(0.25):
            frame["c"] = self.pick(self.rng.normal(size=len(frame)).round(3), self.rows(0.4) * 1)
            frame["c"] = frame.c.mask(self.rows(self.pick(0, 0.1)))
            keywords["context"] = "c"
        if self.chance(0.25):
            frame["b"] = self.each(*self.pick(range(20), (0, 1), "uvw"))
            frame["b"] = frame.b.mask(self.each(True, False, False, False, False))
            keywords["covariates"] = [name for name in ("age", "b") if name in frame]
        reads_states = "allowed" in keywords or keywords["reward"] == "x"
        if not reads_states and self.chance(0.2):
            keywords["states"] = []
        elif self.chance(0.1):
            frame["s"] = (frame.x + self.rng.normal(size=len(frame))).round(1)
            keywords["score"] = "s"
        keywords["randomised"] = self.chance(0.3)
        keywords["lower_is_better"] = bool(keywords["reward"]) and self.chance(0.3)
        self.among = self.pick(None, None, *["x > 0"] * bool(keywords["states"]), "id")
        if self.among == "id":
            self.among = f"g != {frame.g.dropna().tolist()[0]!r}"
        self.rng = usual

    def quantities(self, rng):
        frame, keywords = self.frame, self.keywords
        usual, self.rng = self.rng, rng
        keywords["numeric"] = []
        given = frame.a.notna()
        kept = frame.groupby("id").a.nunique().max() == 1

        def draw(*values):
            return self.each(*values) if kept else rng.choice(values, len(frame))

        if "allowed" not in keywords and self.chance(0.4):
            amounts = self.pick([0, 25, 50, 200], range(5, 100, 5), rng.gamma(4, size=500).round(2))
            dose = pd.Series(draw(*amounts) * self.pick(1, draw(0, 1, 1, 1)), dtype=float)
            repeats = self.rows(self.pick(0, 0.6)) & (self.step > 0)
            frame["a"] = dose.mask(repeats).ffill().where(given)
            keywords["numeric"] += ["a"]
        elif self.chance(0.3):
            frame["e"] = pd.Series(draw(*self.pick((0, 1), ("oral", "iv"), (0, 2.5, 10)))).where(
                given
            )
            keywords["action"] = ["a", "e"]
            keywords["numeric"] += ["e"] * bool((frame.e == 2.5).any())
            for label in keywords.pop("allowed", {}):
                keywords["allowed"] = {(label, frame.e.dropna().iloc[0]): "x > -1"}
        if self.chance(0.25):
            frame["years"] = self.each(*range(20, 80))
            keywords["numeric"] += ["years"]
            alone = self.chance(0.5) and not (self.among or "").startswith("g")
            keywords["sensitive"] = ["years"] if alone else ["g", "years"]
            keywords["worlds"] = self.pick(None, {"years": [30, 70]})
        self.rng = usual

    def blanks(self):
        frame, keywords = self.frame, self.keywords
        for name in ("x", "a", "r"):
            if self.chance(0.2):
                frame[name] = frame[name].mask(self.rows(0.08))
        if "e" in frame:  # Treatments are blank together.
            frame["e"] = frame.e.where(frame.a.notna())
        if self.chance(0.15) and keywords["states"]:
            frame["x"] = frame.x.mask(self.rows(0.03), -999)
            keywords["missing"] |= {"x": [-999]}
        if self.chance(0.05) and keywords["states"]:
            frame.loc[0, "x"] = 400.0
            keywords["real"] |= {"x": [400]}
        if self.layout == "outcome":
            events = [name for name in ("a", "e", "r", "dead") if name in frame]
            frame[events] = frame.groupby("id")[events].shift()
            self.kept = np.r_[True, self.kept[:-1]] | (self.step == 0)
        if self.chance(0.25):
            self.kept &= self.step < self.each(2, 3, 9, 9)
        if self.chance(0.2):
            self.kept &= (self.step != 1) | self.rows(0.7)
        self.frame = frame[self.kept]

    def widen(self):
        changing = [name for name in [*"xzcsaer", "dead"] if name in self.frame]
        fixed = self.frame.drop(columns=[*changing, "t"]).groupby("id").first()
        wide = self.frame.pivot(index="id", columns="t", values=changing).dropna(axis=1, how="all")
        first = self.pick(1, 1, 0)
        wide.columns = [f"{name}{t + (first if name in 'xzcs' else 1)}" for name, t in wide.columns]
        self.frame = fixed.join(wide.infer_objects()).reset_index()
        self.keywords |= {"time": None, "id": self.pick("id", None)}

    def times(self):
        frame, keywords = self.frame.copy(), self.keywords
        kinds = ["numbers", "none"] + ["dates", "names", "irregular", "windows"] * (self.steps > 1)
        kind = self.pick("numbers", *kinds)
        jitter = self.rng.integers(-9, 10, len(frame)) * (frame.t > 0)
        if kind == "none":
            frame = frame.drop(columns="t")
            keywords |= {"time": None, "id": "id" if self.steps > 1 else None}
        elif kind == "windows":
            frame["t"] = 30 * frame.t + jitter
            keywords |= {"step": 30, "window": self.pick("nearest", "first", "last", "mean")}
            if "until" in frame:
                frame["until"] = 30 * frame.until + 9
        elif "until" in frame:
            pass
        elif kind == "dates":
            entry = self.rng.integers(self.pick(1, 50), size=self.people)[frame.id]
            frame["t"] = pd.Timestamp("2024-01-15") + pd.to_timedelta(7 * (frame.t + entry), "D")
        elif kind == "names":
            frame["t"] = np.take(NAMES, frame.t)
            keywords["visits"] = NAMES
        elif kind == "irregular":
            frame["t"] = frame.t + jitter / 30
            keywords["step"] = "irregular"
            if "allowed" in keywords and self.chance(0.5):
                keywords["allowed"] = dict.fromkeys(keywords["allowed"], "not elapsed < 0.8")
            if self.chance(0.4):
                frame["t"] = pd.Timestamp("2024-01-15") + pd.to_timedelta(
                    (30 * frame.t).round(), "D"
                )
                keywords["unit"] = "30 days"
        if keywords["time"] and self.chance(0.1):
            fixed = ["id", "g", "sex", "years", "age", "b", "w", "site"]
            fixed = [name for name in fixed if name in frame]
            enrolled = frame[fixed].drop_duplicates()
            frame = pd.concat([enrolled, frame.drop(columns=fixed[1:])], ignore_index=True)
        self.frame = frame

    def read(self, folder):
        kind = self.pick("frame", "frame", "csv", "european", "xlsx", "parquet")
        path, options = folder / f"study.{kind.replace('european', 'csv')}", {}
        if kind == "frame":
            return causalrl.Trajectories.from_frame(self.frame, **self.keywords)
        if kind == "european":
            options = {"decimal": ",", "encoding": "cp1252"}
            self.frame.to_csv(path, sep=";", date_format="%d.%m.%Y", index=False, **options)
            options["dayfirst"] = True
        else:
            write_table(self.frame.reset_index(drop=True), path)
            options = {"sheet": 0} if kind == "xlsx" else {}
        return causalrl.read(path, **self.keywords, **options)


def check_serving(policy, data):
    """Visit by visit, through JSON, `decide` gives what `action_probabilities` gives at once."""
    schema = data.schema
    rows = data.to_frame()
    table = policy.action_probabilities(rows)
    batch = table.to_numpy()
    owners = rows[schema.id].to_numpy() if schema.has_id else data.ids
    skipped = data.lengths - data.present.sum(1)
    for person in np.argsort(-data.lengths - 3 * skipped)[:4]:
        own = np.flatnonzero(owners == data.ids[person])
        # A closing row only holds the state that the last decision led to.
        own = own[: (data.present & data.decisions)[person].sum()]
        decision = before = None
        for row, expected in zip(rows.iloc[own].to_dict("records"), batch[own], strict=True):
            if decision is None:
                decision = policy.decide(row, first_visit=True)
            else:
                memory = json.loads(json.dumps(decision.memory))
                last = (before["a"], before["e"]) if schema.treatments else before["a"]
                taken = {} if schema.layout == "outcome" else {"previous_action": last}
                decision = policy.decide(row, memory, **taken)
            found = [decision.probabilities.get(action, np.nan) for action in table.columns]
            if schema.dosed and decision.probabilities:  # A dose that stands may be no candidate.
                found = np.dot([*decision.probabilities], [*decision.probabilities.values()])
                expected = expected @ table.columns
            np.testing.assert_allclose(found, expected, atol=1e-6)
            before = row


def run(seed, folder):
    """The step at which the package refused, with its error; or None, if all went through."""
    study, reached = Study(seed), "read"
    try:
        data = study.read(folder)
        reached = "fit"
        posterior = causalrl.SCM.default(data).fit(data, draws=40)
        reached = "fqi"
        gamma = study.pick(0.9, 1)
        policy = causalrl.fqi(data, posterior, gamma=gamma)
        reached = "audit"
        options = {"among": study.among, "tolerance": 0.1, "effort": 0.02}
        result = causalrl.audit(policy, posterior, data, gamma=gamma, **options)
        assert np.isfinite(result.value.mean) and 0 <= result.unfairness.mean <= 1
        assert np.isclose(result.value_by_step["mean"].iloc[-1], result.value.mean)
        assert "is better" in repr(result) and json.dumps(result.to_dict(), allow_nan=False)
        reached = "report"
        result.to_html(folder / "report.html")
        reached = "saving"
        posterior.save(folder / "posterior")
        assert causalrl.load(folder / "posterior").schema == data.schema
        policy.save(folder / "policy")
        served = causalrl.load(folder / "policy")
        reached = "serving"
        pd.testing.assert_frame_equal(*(x.action_probabilities(data) for x in (policy, served)))
        if "drop_missing_sensitive" not in study.keywords:
            assert len(served.action_probabilities(study.frame))
        check_serving(served, data)
    except causalrl.CausalRLError as error:
        return f"{reached}: {error}"
    return None


if __name__ == "__main__":
    warnings.simplefilter("ignore", causalrl.CausalRLWarning)
    for seed in range(*map(int, sys.argv[1:])):
        with tempfile.TemporaryDirectory() as name:
            try:
                print(seed, run(seed, Path(name)) or "done", flush=True)
            except Exception:
                print(seed, "CRASH", traceback.format_exc(-4), flush=True)
