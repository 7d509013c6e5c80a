"""The stamp of a measurement: the code, the libraries and the machine that produced it."""

import platform
import re
import subprocess
import sys
from datetime import date
from importlib.metadata import version
from pathlib import Path

# Module -> distribution. A stamp lists those that the measuring process has imported.
DISTRIBUTIONS = {
    "torch": "torch",
    "gymnasium": "gymnasium",
    "numpy": "numpy",
    "ale_py": "ale-py",
    "mujoco": "mujoco",
    "stable_baselines3": "stable-baselines3",
    "sbx": "sbx-rl",
    "jax": "jax",
}


def describe_commit(source_tree: Path) -> str:
    """Return the checked-out commit, with "-dirty" if a Python file differs from it."""
    if not (source_tree / ".git").exists():
        return "unknown"

    def run_git(*arguments: str) -> str:
        return subprocess.check_output(["git", "-C", source_tree, *arguments], text=True).strip()

    is_dirty = run_git("status", "--porcelain", "--", "*.py")
    return run_git("rev-parse", "--short", "HEAD") + ("-dirty" if is_dirty else "")


def get_cpu_name() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", cpu_info, re.MULTILINE))
    if len(fields) < 3:
        return platform.processor() or platform.machine()
    # A virtual machine may have one model name for several generations.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def make_stamp(commit: str) -> dict:
    versions = {name: version(name) for module, name in DISTRIBUTIONS.items() if module in sys.modules}
    return {
        "commit": commit,
        "date": date.today().isoformat(),
        "cpu": get_cpu_name(),
        "versions": {"python": platform.python_version()} | versions,
    }
