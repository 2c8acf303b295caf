"""A saved row is reused if nothing that it was computed from has changed, and only then."""

import shutil
import sys
from importlib import import_module, invalidate_caches, metadata
from pathlib import Path

import pandas as pd
import pytest

import causalrl
from causalrl.studies import folder, installed, runner
from causalrl.studies.fingerprint import Fingerprint

pytestmark = pytest.mark.workers

QUICK = {"people": 60, "seeds": 1, "horizon": 3, "effort": 0.05, "workers": 1, "progress": False}

PREAMBLE = """
import abc, collections, contextlib, dataclasses, enum, functools, threading, types
import joblib, numpy as np, pandas as pd, torch
def inner(x=0):
    return x + 111
"""
FORMS = {
    "cache": "cut = functools.cache(inner)",
    "cache over a helper": "@functools.lru_cache(8)\ndef cut(): return inner()",
    "partial": "cut = functools.partial(functools.cache(inner), 1)",
    "wraps": "def deco(f): return functools.wraps(f)(lambda: f())\ncut = deco(inner)",
    "a library's decorator": "cut = torch.no_grad()(inner)",
    "joblib": "cut = joblib.Memory(None).cache(inner)",
    "vectorize": "cut = functools.partial(np.vectorize(inner), 1)",
    "attribute": "def cut(): return cut.level\ncut.level = 111",
    "cached method": "class A:\n @functools.cache\n def f(self): return inner()\ncut = A().f",
    "cached call": "class A:\n @functools.cache\n def __call__(self): return inner()\ncut = A()",
    "cached property": (
        "class A:\n @functools.cached_property\n def x(self): return inner()\n"
        "a = A()\ndef cut(): return a.x"
    ),
    "class method": "class A(abc.ABC):\n f = classmethod(lambda _: inner())\ncut = A.f",
    "bound": "cut = types.MethodType(inner, 1)",
    "dataclass": (
        "@dataclasses.dataclass(slots=True)\nclass A:\n x: int = 111\ndef cut(): return A().x"
    ),
    "dict subclass": "class A(dict):\n def f(self): return inner()\ncut = A().f",
    "enum": "class A(enum.IntEnum):\n B = 1\n def f(self): return inner()\ncut = A.B.f",
    "dict view": "levels = {'a': 111}.values()\ndef cut(): return max(levels)",
    "categories": "s = pd.Series([1], dtype=pd.CategoricalDtype([1, 111]))\ndef cut(): return s",
    "tensor": "w = torch.tensor(111, dtype=torch.bfloat16)\ndef cut(): return w",
    "pattern": "import re\np = re.compile('111')\ndef cut(): return p",
    "generator of numbers": "rng = np.random.default_rng(111)\ndef cut(): return rng",
    "under a lock": "lock = threading.Lock()\ndef cut():\n with lock: return inner()",
    "looked up by name": "def cut(): return globals()['inner']()",
}


def defined(source):
    scope = {"__name__": "__main__"}
    exec(source, scope)
    return scope


@pytest.mark.parametrize("form", FORMS)
def test_an_edit_is_seen_through_any_wrapper(form):
    source = f"{PREAMBLE}{FORMS[form]}\ndef method(data, seed): return cut()"
    method = defined(source)["method"]
    before = Fingerprint(method).digest
    method(None, 0)
    assert Fingerprint(method).digest == before
    assert Fingerprint(defined("\n" + source)["method"]).digest == before
    assert Fingerprint(defined(source.replace("111", "112"))["method"]).digest != before


def test_what_cannot_be_looked_into_is_new_each_time():
    cuts = (x for x in range(3))
    assert Fingerprint(cuts).digest != Fingerprint(cuts).digest


@pytest.mark.parametrize(
    "source",
    [
        "import mine.cuts\ndef method(): return mine.cuts.cut()",
        "import mine.cuts as m\ndef method(name='cut'): return getattr(m, name)()",
        "def method():\n import mine.cuts\n return mine.cuts.cut()",
        "def method():\n from mine import cuts\n return cuts.cut()",
        "def method():\n from mine.cuts import cut\n return cut()",
    ],
)
def test_an_edit_to_the_users_module_is_seen(tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "mine").mkdir()
    digests = []
    for level in 1, 1, 2:
        (tmp_path / "mine" / "cuts.py").write_text(f"def cut(): return {level}")
        invalidate_caches()
        digests.append(Fingerprint(defined(source)["method"]).digest)
        del sys.modules["mine"], sys.modules["mine.cuts"]
    assert digests[0] == digests[1] != digests[2]


def method_with(cut):
    """A method that treats everyone whose state is above the value of this expression."""
    return defined(
        "import causalrl, functools, os, pathlib\n"
        f"@functools.cache\ndef cut(): return float({cut})\n"
        "def method(data, seed): return causalrl.Rule(lambda now: (now.state > cut()) * 1)"
    )["method"]


def value(method, **options):
    return causalrl.study(methods={"m": method}, **QUICK | options).value[0]


@pytest.fixture
def runs(monkeypatch):
    """A list that grows with each row that is computed."""
    figures = runner._figures
    computed = []
    monkeypatch.setattr(runner, "_figures", lambda *x: computed.append(x) or figures(*x))
    return computed


def test_an_edit_under_a_cache_gives_the_new_value(tmp_path):
    assert value(method_with(-9), path=tmp_path) != value(method_with(9), path=tmp_path)
    assert value(method_with(9), path=tmp_path) == value(method_with(9))


@pytest.mark.parametrize(
    "cut",
    [
        "pathlib.Path('cut.txt').read_text()",
        "pathlib.Path('..', {here!r}).joinpath('cut.txt').read_text()",
        "os.environ['CUT']",
    ],
)
def test_a_file_or_a_variable_that_a_method_names_counts(tmp_path, monkeypatch, runs, cut):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere" if "here" in cut else tmp_path)
    found = []
    for level in "-9", "-9", "9":
        (tmp_path / "cut.txt").write_text(level)
        monkeypatch.setenv("CUT", level)
        found.append(value(method_with(cut.format(here=str(tmp_path))), path=tmp_path / "study"))
    assert len(runs) == 2
    assert found[0] == found[1] != found[2] == value(method_with(9))


def test_rows_of_an_older_release_are_run_again_and_left_alone(tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "version1_study", tmp_path / "study")
    old = {file: file.read_bytes() for file in path.iterdir()}
    table = causalrl.study(methods="random", path=path, **QUICK)
    pd.testing.assert_frame_equal(table, causalrl.study(methods="random", **QUICK))
    assert len(list(path.iterdir())) == len(old) + 1
    assert {file: file.read_bytes() for file in old} == old


def test_any_edit_to_the_package_runs_rows_again(tmp_path, monkeypatch, runs):
    package = Path(causalrl.__file__).parent
    copy = shutil.copytree(package, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    for addition, computed in ("", 1), ("", 1), ("LIMIT = 1\n", 2):
        with open(copy / "policies" / "rules.py", "a") as file:
            file.write(addition)
        monkeypatch.setattr(folder, "PACKAGE_CODE", installed._source_digest(copy))
        value("random", path=tmp_path / "study")
        assert len(runs) == computed


@pytest.mark.parametrize(
    ("library", "computed"), [("causalrl-scm", 2), ("numpy", 2), ("llvmlite", 2), ("ruff", 1)]
)
def test_another_release_of_a_library_that_is_used_runs_rows_again(
    tmp_path, monkeypatch, runs, library, computed
):
    value("random", path=tmp_path)
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda x: "99" if x == library else version(x))
    value("random", path=tmp_path)
    assert len(runs) == computed


def test_a_worker_with_another_release_gives_no_row():
    row = runner._replicate("another digest", set(), None, None, ())
    assert "other code of causalrl" in row["error"]


def test_a_worker_with_another_edit_of_a_module_gives_no_row(tmp_path, monkeypatch):
    source = "import causalrl\ndef method(*_): return causalrl.Rule(lambda now: {})"
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "edited.py").write_text(source.format("1"))
    method = import_module("edited").method
    (tmp_path / "edited.py").write_text(source.format("1 - 1"))
    with pytest.warns(causalrl.CausalRLWarning, match="other code of .edited.method.*workers=1"):
        value(method, seeds=2, workers=2, path=tmp_path / "study")
    always = value(lambda *_: causalrl.Rule(lambda now: 1))
    assert value(method, seeds=2, workers=1, path=tmp_path / "study") == always
    del sys.modules["edited"]


def test_a_fitted_process_and_a_held_policy_are_reused_after_use(tmp_path, linear, runs):
    posterior = linear.posterior
    policy = linear.policy
    for _ in range(2):
        value(lambda *_: posterior and policy, processes={"fit": posterior}, path=tmp_path)
    assert len(runs) == 1
