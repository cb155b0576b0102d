import pytest

from fl_sim.utils import resource_limits as allotment

GIB = 2**30


@pytest.mark.parametrize(
    ("groups", "files", "cores", "gib"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, float("inf"), 64),
        ("0::/", {"cpu.max": "150000 100000", "memory.max": 4 * GIB}, 1.5, 4),
        (
            "0::/job/step",
            {"job/memory.max": 8 * GIB, "job/step/memory.max": "max"},
            float("inf"),
            8,
        ),
        (
            "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": 300000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 2 * GIB,
            },
            3,
            2,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, float("inf"), 64),
    ],
)
def test_control_groups_of_either_version_limit_cores_and_memory(
    machine, groups, files, cores, gib
):
    machine(groups, files)
    assert (allotment.allotted_cores(), allotment.usable_memory()) == (cores, gib * GIB)


def test_slurms_allocation_limits_them_too(machine, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "2048")
    assert (allotment.allotted_cores(), allotment.usable_memory()) == (3, 6 * GIB)
