"""Compiling the search where Numba cannot write its cache."""

import os
import subprocess
import sys


def test_search_runs_without_a_writable_cache_directory():
    # This locator has no directory to offer unless NUMBA_CACHE_DIR is set, like all of them when read-only.
    env = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    script = "from latentzero.search.mcts import warm_up_jit; warm_up_jit()"
    result = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
