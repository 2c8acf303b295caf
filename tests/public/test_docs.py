"""The manual's code runs, its links lead somewhere, and the layout is as it says."""

import pkgutil
import re
import runpy
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("*/*.md"))]
PAGES = [page for page in PAGES if not page.parent.name.startswith(".")]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))


@pytest.mark.manual
@pytest.mark.parametrize(
    "page", [*filter(code_of, PAGES)], ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page), "utf-8")
    (tmp_path / "models").symlink_to(ROOT / "models")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings
                ]


def test_the_manual_installs_pycfrl_as_the_tests_do():
    (pinned,) = re.findall(r"--no-deps pycfrl\S+", (ROOT / "Makefile").read_text("utf-8"))
    assert f"pip install {pinned}" in (ROOT / "docs/pycfrl.md").read_text("utf-8")


def test_the_reference_is_current():
    built = runpy.run_path(str(ROOT / "docs/reference.py"))
    assert built["page"]() == built["PAGE"].read_text("utf-8"), "Run python docs/reference.py"


CONTRIBUTING = (ROOT / "docs/contributing.md").read_text("utf-8")


def test_the_functions_and_files_that_contributors_are_sent_to_exist():
    walk = CONTRIBUTING.split("## One audit")[1].split("## ")[0]
    names = re.findall(r"`([\w.]+)`", walk)
    assert len(names) > 20 and all(pkgutil.resolve_name(f"causalrl.{name}") for name in names)
    for path in re.findall(r"`(\w+/[\w/]*\.py)`", CONTRIBUTING):
        assert (ROOT / path).exists() or (ROOT / "causalrl" / path).exists(), path


def test_no_folder_of_the_package_has_more_than_sixteen_files():
    counts = Counter(path.parent for path in (ROOT / "causalrl").rglob("*.py"))
    assert max(counts.values()) <= 16, counts.most_common(3)


def test_the_layout_is_the_one_that_is_enforced():
    rows = re.findall(r"^\| (`.*?`) \|", CONTRIBUTING.split("## One audit")[0], re.M)
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    shown = [name for row in rows[1:] for name in re.findall(r"`(\w+)", row)]
    assert shown == [name for layer in reversed(layers) for name in layer.split(" | ")]
