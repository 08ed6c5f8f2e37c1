"""Offloading pins no more than a container's limit and the machine's other processes allow."""

import types

import pytest

from gradbridge.adapters._saving import host_limits, offload

MIB = 1 << 20


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes the files of a Linux system with 1024 MiB, all of it available."""
    monkeypatch.setattr(host_limits, "ROOT", tmp_path)

    def write(files, available=1024):
        meminfo = f"MemTotal: {1024 << 10} kB\nMemAvailable: {available << 10} kB\n"
        for name, content in {"proc/meminfo": meminfo, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


def new_pool(gpus=1):
    return offload.pool_of.__wrapped__(types.SimpleNamespace(pin=lambda _: object()), gpus)


def assert_largest_array(mebibytes, gpus=1):
    assert new_pool(gpus).take(mebibytes * MIB) is not None
    assert new_pool(gpus).take(mebibytes * MIB + 1) is None


def test_the_gpus_share_half_of_an_idle_machine(system):
    system({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"})
    assert_largest_array(256, gpus=2)


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/", "memory.max"),
        ("0::/job/step", "job/memory.max"),
        ("0::/job", "job/memory.high"),
        ("5:cpu,cpuacct:/other\n4:memory:/docker/unseen", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_containers_limit_stands_for_the_machines_memory(system, membership, file):
    system({"proc/self/cgroup": membership, f"sys/fs/cgroup/{file}": 256 * MIB})
    assert_largest_array(128)


def test_other_processes_in_the_container_count_but_idle_file_cache_does_not(system):
    group = {"max": 256 * MIB, "current": 240 * MIB, "stat": f"anon 1\ninactive_file {64 * MIB}"}
    files = {f"sys/fs/cgroup/memory.{name}": content for name, content in group.items()}
    system({"proc/self/cgroup": "0::/", **files})
    assert_largest_array(256 - 240 + 64 - 256 // 8)


def test_a_pool_grows_only_while_the_machine_has_memory_to_spare(system):
    system({})
    pool = new_pool()
    pool.give_back(pool.take(16 * MIB))
    system({}, available=100)
    assert pool.take(24 * MIB) is None
    assert pool.take(16 * MIB) is not None
    system({})
    assert pool.take(24 * MIB) is not None


def test_the_figures_of_this_machine_are_plausible():
    assert all(0 < each.available <= each.total for each in host_limits.host_limits())
