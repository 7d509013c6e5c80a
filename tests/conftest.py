import re
import sys

import pytest
import torch
from helpers.loops import SMALL_CONFIG

torch.set_num_threads(1)

# The error of a test that needs a library which pyproject.toml leaves out on Python 3.15 and later.
MISSING_BUILD_PATTERN = re.compile(
    r"^E .*?(No module named '(ale_py|h5py|onnxruntime|ray)'|\S+ has no build for Python \d+\.\d+)",
    re.MULTILINE,
)


def pytest_addoption(parser):
    parser.addoption("--seeds", nargs="+", type=int, default=[0], help="seeds of the probe env tests")


def pytest_generate_tests(metafunc):
    if "training_seed" in metafunc.fixturenames:
        metafunc.parametrize(
            "training_seed", metafunc.config.getoption("seeds"), indirect=True, ids="seed{}".format
        )


@pytest.fixture
def training_seed(request, monkeypatch):
    """Run the test once for each of `--seeds`, which `train_loop` then uses."""
    monkeypatch.setitem(SMALL_CONFIG, "seed", request.param)


@pytest.fixture(params=["unizero_ppo", "unizero"])
def policy(request):
    """Run the test once for each value of the `policy` setting."""
    return request.param


def skip_if_build_is_missing(report):
    """Report a failure that matches MISSING_BUILD_PATTERN as a skip. On Python 3.14 it remains a failure."""
    may_skip = report.failed and sys.version_info >= (3, 15)
    if may_skip and (match := MISSING_BUILD_PATTERN.search(report.longreprtext)):
        report.outcome, report.longrepr = "skipped", (report.fspath, 1, match[1])
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_if_build_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_if_build_is_missing((yield))
