"""C programs build against an export, and nothing that they pass can make it misuse memory."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec
from saved.exporting import Small, save
from support.exports import package_in
from support.manual import blocks_of

import sotjit
from sotjit.exporting import linking

PAGE = Path(__file__).parents[2] / "docs" / "deployment.md"
SANITIZED = ["gcc", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def test_the_manuals_example_builds_and_runs(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "net")
    (source,), commands = blocks_of(PAGE, "c"), blocks_of(PAGE, "sh")
    (tmp_path / "main.c").write_text(source)
    (build,) = (block for block in commands if "main.c" in block)
    strict = build.replace("cc ", "cc -Wall -Wextra -Werror -pedantic ", 1)
    printed = subprocess.check_output(["sh", "-ec", strict], cwd=tmp_path, text=True)
    first = package_in(folder).Model()(np.full((1, 3, 64, 96), 0.5, "float32"))[0].flat[0]
    assert printed == f"{first:g}\n"


class Looping(Small):
    def forward(self, image, turns):
        x, scores = super().forward(image)
        rows, step = [scores], paddle.zeros([], "int64")
        while step < turns:
            rows.append(rows[-1] + paddle.gather(scores, step.reshape([1]), 1))
            step += 1
        return x, paddle.stack(rows)


def test_it_is_clean_under_address_sanitizer(tmp_path, monkeypatch):
    (tmp_path / "empty.c").write_text("int main(void) { return 0; }")
    probe = f"{' '.join(SANITIZED)} empty.c -o empty && ./empty"
    if subprocess.run(probe, shell=True, cwd=tmp_path, capture_output=True).returncode != 0:
        pytest.skip("GCC's AddressSanitizer does not work here")
    monkeypatch.setattr(linking, "compiler", lambda _: SANITIZED)
    saved = save(Looping(), tmp_path / "saved", [None, 3, None, None], InputSpec([], "int64"))
    sotjit.export(saved, tmp_path / "net", targets=["avx2"], examples=[[(1, 3, 64, 64)]])
    fuzz = Path(__file__).with_name("fuzz.c")
    command = [*SANITIZED, fuzz, "-Inet", "-Lnet", "-lnet", "-Wl,-rpath,net", "-pthread"]
    subprocess.run([*command, "-o", "fuzz"], cwd=tmp_path, check=True)
    done = subprocess.run(
        ["./fuzz", "net/weights.bin", tmp_path, "16000"],
        cwd=tmp_path,
        env=os.environ | {"ASAN_OPTIONS": "allocator_may_return_null=1"},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    good, *bad_inputs, bad_files, old_cpu, no_memory = map(int, done.stdout.split())
    assert good > 500 and min(bad_inputs) > 500 and min(sum(bad_inputs), bad_files) > 10_000
