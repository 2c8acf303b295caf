"""A kernel gives the right numbers whatever has happened to its cache on disk."""

import errno
import os
import runpy

import numba
import numpy as np
import pytest

SOURCE = """
from causalrl.kernels.jit import Vector, kernel

@kernel
def first_doubled(x: Vector):
    return 2 * x[0]
"""


@pytest.fixture
def was_cached(tmp_path, monkeypatch):
    """Define a small kernel anew, check its result, and say whether it came from the disk."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "loops.py").write_text(SOURCE)

    def define():
        loop = runpy.run_path(str(tmp_path / "loops.py"), run_name=__name__)["first_doubled"]
        assert loop(np.array([21.0])) == 42
        return bool(loop.stats.cache_hits)

    return define


def with_a_hole(stored):
    """As a power cut leaves a file: whole in length, with zeros in its machine code."""
    start = len(stored) // 8
    return stored[:start] + bytes(200) + stored[start + 200 :]


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("damage", [lambda _: b"", lambda stored: stored[:-40], with_a_hole])
def test_a_damaged_cache_is_made_again(tmp_path, was_cached, pattern, damage):
    assert not was_cached()
    (file,) = tmp_path.rglob(pattern)
    file.write_bytes(damage(file.read_bytes()))
    assert not was_cached()
    assert was_cached()


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_cache_file_that_cannot_be_replaced_is_done_without(tmp_path, was_cached, pattern):
    was_cached()
    (file,) = tmp_path.rglob(pattern)
    file.unlink()
    file.mkdir()
    assert not was_cached()


def test_a_full_disk_is_done_without(was_cached, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert not was_cached()
    assert not was_cached()


def test_no_folder_for_a_cache_is_needed(tmp_path, was_cached, monkeypatch):
    (tmp_path / "__pycache__").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "__pycache__"))
    assert not was_cached()
