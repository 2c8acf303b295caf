"""Advice that names a keyword can be typed into the command as it stands."""

import shlex

import pytest

from causalrl.cli.advice import with_options

KEYWORDS = {"stages", "real", "missing", "step", "guard", "first_visit", "reward", "confounders"}


@pytest.mark.parametrize(
    ("python", "command"),
    [
        ("Pass stages={'y': 'all'}.", "Pass --stages y=all."),
        ("pass stages={'a': [0, 2]}. If", "pass --stages a=0,2. If"),
        ("pass stages={'a': range(1, 6)}.", "pass --stages a=1,2,3,4,5."),
        ("pass missing={'pain score': [-9, 99]}", "pass --missing 'pain score=-9,99'"),
        ('or step="4 weeks", or step=30.', "or --step '4 weeks', or --step 30."),
        ("confirm it with step=.", "confirm it with --step."),
        ("pass guard=False, or first_visit=True", "pass --no-guard, or --first-visit"),
        ("the others' process: pass reward=None", "the others' process: pass no --reward"),
    ],
)
def test_a_keyword_becomes_its_option(python, command):
    assert with_options(python, KEYWORDS) == command


@pytest.mark.parametrize(
    "message",
    [
        "Column 'step=2' has \"it's real=True\" in row 3.",
        "fit SCM.default(data, confounders=['age']).",
        "with a longer horizon=",
        "whose first row has step==2.",
        "pass stages={'a': ..., 2}",
    ],
)
def test_users_text_and_python_and_other_verbs_keywords_are_left(message):
    assert with_options(message, KEYWORDS) == message


@pytest.mark.parametrize("name", ["it's $(x)", "a}b", 'say "no"; `x`'])
def test_a_columns_name_stays_text_in_a_shell(name):
    for advice, typed in (f"real={name!r}", name), (f"real={ {name: [1]} }", f"{name}=1"):
        assert with_options(advice, KEYWORDS) == shlex.join(["--real", typed])
