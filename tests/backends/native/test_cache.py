"""Kernels are compiled once, and trouble with the disk cache costs only a recompile."""

import ctypes
import dataclasses
import os
import subprocess
import sys
import tempfile

import paddle
import pytest
from support.processes import in_a_fork

import sotjit
from sotjit import disk_cache
from sotjit.backends.native.llvm import linker, objects
from sotjit.backends.native.target import Target
from sotjit.cli import commands
from sotjit.errors import SotjitWarning

IR = "define i64 @answer() { ret i64 42 }"


@pytest.fixture(autouse=True)
def folder(empty_cache):
    return disk_cache.folder()


@pytest.fixture
def compiles_after_restart():
    """Runs the kernel as a new process would, and says how many compiles that took."""

    def run(**differences):
        before = objects.compile_count()
        module = objects.compile_ir(IR, "answer", dataclasses.replace(Target.host(), **differences))
        library = linker.link(module)
        assert ctypes.CFUNCTYPE(ctypes.c_int64)(library.address)() == 42
        return objects.compile_count() - before

    return run


def test_processes_share_the_cache(folder):
    script = f"""
from sotjit.backends.native.llvm import objects
from sotjit.backends.native.target import Target
for number in range(20):
    objects.compile_ir({IR!r}.replace("42", str(number)), "answer", Target.host())
print(objects.compile_count())
"""
    command = [sys.executable, "-c", script]
    rivals = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    assert sum(int(rival.communicate()[0]) for rival in rivals) >= 20
    assert disk_cache.entries() == 20
    assert int(subprocess.check_output(command)) == 0


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:-1] + b"?"])
def test_a_damaged_entry_is_compiled_again(damage, folder, compiles_after_restart):
    assert compiles_after_restart() == 1
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compiles_after_restart(), compiles_after_restart()] == [1, 0]


def test_another_cpu_has_its_own_entries(compiles_after_restart):
    compiles_after_restart()
    assert (compiles_after_restart(cpu="generic"), disk_cache.entries()) == (1, 2)


def test_an_unusable_folder_is_no_error(folder, compiles_after_restart):
    folder.parent.write_text("a file is in the way")
    assert [compiles_after_restart(), compiles_after_restart()] == [1, 1]
    disk_cache.clear()
    assert (disk_cache.entries(), disk_cache.size()) == (0, 0)


def test_a_full_disk_leaves_nothing_behind(monkeypatch, folder, compiles_after_restart):
    def fail(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    assert compiles_after_restart() == 1
    assert not list(folder.iterdir())


def test_entries_are_private_and_a_shared_folder_is_not_trusted(folder):
    disk_cache.store("key", b"code")
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.iterdir()))
    assert disk_cache.load("key") == b"code"
    folder.chmod(0o777)
    assert disk_cache.load("key") is None
    with pytest.warns(SotjitWarning, match="the folder can be written by other users") as caught:
        for function in (lambda x: x + 1, lambda x: x * 3):
            sotjit.symbolic_translate(function)(paddle.ones([3]))
    assert len(caught) == 1


def test_the_command_says_why_an_entry_is_ignored(folder, capsys):
    disk_cache.store("key", b"code")
    next(folder.iterdir()).chmod(0o666)
    assert disk_cache.load("key") is None
    commands.cache(clear=False)
    assert "It is ignored, as an entry can be written" in capsys.readouterr().out


@pytest.mark.skipif(os.name == "nt" or os.geteuid() != 0, reason="only root can act as two users")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_another_user_reads_a_cache_of_roots_and_of_nobody_elses(monkeypatch):
    def as_another_user():
        os.seteuid(54321)
        disk_cache.store("new", b"more")
        found = disk_cache.load("key"), disk_cache.load("new")
        return found, disk_cache.why_ignored(), disk_cache.is_read_only()

    with tempfile.TemporaryDirectory() as top:  # Only its owner can enter pytest's own.
        monkeypatch.setenv("SOTJIT_CACHE_DIR", top)
        disk_cache.store("key", b"code")
        found, reason, _ = in_a_fork(as_another_user)
        assert found == (None, None) and "cannot be read" in reason
        subprocess.check_call(["chmod", "-R", "a+rX", top])
        assert in_a_fork(as_another_user) == ((b"code", None), None, True)
        os.chown(disk_cache.folder(), 12345, -1)
        found, reason, _ = in_a_fork(as_another_user)
        assert found == (None, None) and "neither this user nor root" in reason


def test_the_least_recently_used_entries_go_first(monkeypatch, folder):
    monkeypatch.setattr(disk_cache, "LIMIT_BYTES", 4000)
    monkeypatch.setattr(disk_cache, "_bytes_until_trim", 0)
    for age, key in enumerate("abc"):
        disk_cache.store(key, bytes(1000))
        os.utime(next(folder.glob(key + ".*")), (age, age))
    disk_cache.load("a")
    disk_cache.store("d", bytes(1000))
    assert [key for key in "abcd" if disk_cache.load(key)] == ["a", "c", "d"]
    assert disk_cache.size() <= 4000


def test_clear_removes_only_entries(folder):
    disk_cache.store("key", b"code")
    (folder / "notes.txt").write_text("mine")
    disk_cache.clear()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


@pytest.mark.skipif(sys.platform == "win32", reason="it makes a link")
def test_an_entry_that_is_a_link_is_not_read(folder, tmp_path):
    disk_cache.store("key", b"data")
    assert disk_cache.load("key") == b"data"
    (entry,) = disk_cache.folder().glob("key*")
    entry.symlink_to(entry.rename(tmp_path / "elsewhere"))
    assert disk_cache.load("key") is None
