"""Memory and CPU limits of cgroups."""

import os

import pytest

from latentzero.core import hardware

MEMBERSHIP_V1 = "5:cpu,cpuacct:/slurm/job\n4:memory:/slurm/job\n0::/"


@pytest.mark.parametrize(
    ("membership", "files", "expected_cpu_count"),
    [
        ("0::/", {"memory.max": "5000", "memory.stat": "anon 1000\nfile 3000", "cpu.max": "max 100"}, 64),
        (
            "0::/slurm/job",
            {
                "slurm/job/memory.max": "max",
                "slurm/memory.max": "5000",
                "slurm/memory.stat": "anon 1000",
                "slurm/job/cpu.max": "800 100",
                "slurm/cpu.max": "250 100",
            },
            2,
        ),
        (
            MEMBERSHIP_V1,
            {
                "memory/memory.limit_in_bytes": "9223372036854771712",
                "memory/slurm/job/memory.limit_in_bytes": "5000",
                "memory/slurm/job/memory.stat": "rss 10\ntotal_rss 1000",
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100",
                "cpu/slurm/job/cpu.cfs_quota_us": "50",
                "cpu/slurm/job/cpu.cfs_period_us": "100",
            },
            1,
        ),
        (MEMBERSHIP_V1, {"memory/memory.limit_in_bytes": "5000", "memory/memory.stat": "total_rss 1000"}, 64),
    ],
    ids=["v2 container", "v2 nested", "v1 nested", "v1 container"],
)
def test_tightest_cgroup_limit_applies(membership, files, expected_cpu_count, tmp_path, monkeypatch):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(hardware, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert (hardware.get_available_memory(), hardware.get_cpu_count()) == (4000, expected_cpu_count)
