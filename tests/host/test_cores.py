"""The default number of threads follows the machine, and how the process was started."""

import os
import subprocess
import sys

import pytest
from support.systems import needs_linux

import sotjit
from sotjit import host
from sotjit.host import cores, system

V1 = "37 36 0:33 {root} {top} rw,relatime shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
V2 = "46 36 0:42 {root} {top} rw,relatime - cgroup2 cgroup2 rw\n"
PADDLES = {"CUSTOM_DEVICE_ROOT": "", "OMP_NUM_THREADS": "1"}


def forget():
    for function in (host.linux._core_of, system.cpu_quota, system.initial_variables):
        function.cache_clear()


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the files of a machine whose 16 CPUs are 8 cores, for a process with no variables."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    needs_linux("/proc")
    for cpu in range(16):
        write(f"cpus/cpu{cpu}/topology/thread_siblings_list", f"{cpu % 8},{cpu % 8 + 8}\n")
    monkeypatch.setattr(host.linux, "_PROCESS", tmp_path / "process")
    monkeypatch.setattr(host.linux, "_CPUS", tmp_path / "cpus")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(os, "environ", {"PYTEST_CURRENT_TEST": ""})
    forget()
    yield write
    forget()


@pytest.mark.parametrize(
    ("cpus", "count"), [(range(16), 8), ({0, 8}, 1), ({0, 1}, 2), ({40, 41}, 2)]
)
def test_it_counts_the_physical_cores_in_the_affinity(write, monkeypatch, cpus, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))
    assert sotjit.get_num_threads() == count


@pytest.mark.parametrize("mount", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("root", "quotas", "count"),
    [
        ("/", {"pod/box": None}, 8),
        ("/", {"pod/box": 2.5}, 2),
        ("/", {"pod/box": 0.2}, 1),
        ("/", {"pod/box": 64}, 8),
        ("/", {"pod/box": 6, "pod": 3, "other": 1}, 3),
        ("/pod/box", {".": 4}, 4),
        ("/elsewhere", {".": 4}, 4),
    ],
)
def test_the_tightest_quota_limits_it(write, tmp_path, mount, root, quotas, count):
    write("process/cgroup", "3:cpuset:/other\n2:cpu,cpuacct:/pod/box\n0::/pod/box\n")
    write("process/mountinfo", mount.format(root=root, top=tmp_path / "groups"))
    for group, quota in quotas.items():
        time = quota and int(quota * 50000)
        if mount == V1:
            write(f"groups/{group}/cpu.cfs_quota_us", f"{time or -1}\n")
            write(f"groups/{group}/cpu.cfs_period_us", "50000\n")
        else:
            write(f"groups/{group}/cpu.max", f"{time or 'max'} 50000\n")
    assert sotjit.get_num_threads() == count


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({"PADDLE_LOCAL_SIZE": "3"}, 2),
        ({"PADDLE_LOCAL_SIZE": "20"}, 1),
        ({"PADDLE_LOCAL_SIZE": "0"}, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 2),
        ({"PADDLE_CURRENT_ENDPOINT": "a:2", "PADDLE_TRAINER_ENDPOINTS": "a:1,a:2,b:1,b:2"}, 4),
        ({"PADDLE_LOCAL_SIZE": "2", "OMP_NUM_THREADS": "3,2"}, 3),
        ({"OMP_NUM_THREADS": "3", "SOTJIT_NUM_THREADS": "5"}, 5),
        ({"OMP_NUM_THREADS": "many"}, 8),
    ],
)
def test_ranks_share_the_cores_unless_a_variable_says_otherwise(write, variables, count):
    os.environ.update(variables)
    assert sotjit.get_num_threads() == count


@pytest.mark.parametrize(
    ("variables", "count"),
    [({}, 1), ({"PADDLE_LOCAL_SIZE": "2"}, 4), ({"OMP_NUM_THREADS": "3"}, 3)],
)
def test_a_worker_has_one_thread_unless_it_knows_better(write, variables, count):
    write("process/stat", "7 (a) b) R 1 7 7 0 -1 4194368 0 0\n")
    os.environ.update(variables)
    assert sotjit.get_num_threads() == count


@pytest.mark.parametrize(
    ("inherited", "added", "count"),
    [
        ({}, PADDLES, 8),
        (PADDLES, {}, 1),
        ({"CUSTOM_DEVICE_ROOT": "/plugins"}, PADDLES, 8),
        ({"OMP_NUM_THREADS": "1"}, PADDLES, 1),
        ({}, {"OMP_NUM_THREADS": "2"}, 2),
        ({"CUSTOM_DEVICE_ROOT": "", "HOME": "/", "OMP_NUM_THREADS": "1"}, {}, 1),
        (PADDLES | {"OMP_NUM_THREADS": "2"}, {}, 2),
    ],
)
def test_one_openmp_thread_counts_only_if_the_process_started_with_it(
    write, inherited, added, count
):
    write("process/environ", "".join(f"{name}={value}\0" for name, value in inherited.items()))
    os.environ.update(inherited | added)
    assert sotjit.get_num_threads() == count


@pytest.mark.parametrize(("launchers", "count"), [("", 4), ("OMP_NUM_THREADS=1\0", 1)])
def test_a_rank_goes_by_what_its_launcher_started_with(write, launchers, count):
    write(f"{os.getppid()}/environ", launchers)
    write("process/environ", "OMP_NUM_THREADS=1\0")
    os.environ.update(PADDLES, PADDLE_LOCAL_SIZE="2")
    assert sotjit.get_num_threads() == count


FAMILY = """
import multiprocessing, os, subprocess, sys
import paddle

def show():
    import sotjit
    sotjit.host.system.physical_cores, sotjit.host.system.cpu_quota = lambda: 8, lambda: 6
    print(sotjit.get_num_threads(), flush=True)

if __name__ == "__mp_main__":
    show()
elif sys.argv[1:]:
    show()
else:
    if os.fork() == 0:
        show()
        os._exit(0)
    os.wait()
    show()
    subprocess.run([sys.executable, __file__, "child"])
    (worker := multiprocessing.get_context("spawn").Process()).start()
    worker.join()
"""


def test_real_children_and_workers_of_a_process_that_has_imported_paddle(tmp_path):
    needs_linux("fork")
    (script := tmp_path / "family.py").write_text(FAMILY)
    unset = {*PADDLES, *cores._LOCAL_RANKS, "SOTJIT_NUM_THREADS"}
    variables = {name: value for name, value in os.environ.items() if name not in unset}
    printed = subprocess.check_output([sys.executable, script], env=variables, text=True)
    forked, parent, child, spawned = map(int, printed.split())
    assert (forked, parent, child, spawned) == (1, 6, 1, 1)
