"""Compiles LLVM IR text to object code for a target, and keeps the result in the disk cache."""

from __future__ import annotations

import functools
import hashlib
import time
from collections.abc import Mapping
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from sotjit import config, disk_cache
from sotjit.backends.native.executable.data import Module
from sotjit.backends.native.target import Target
from sotjit.host import locks

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

# Kernels arrive with explicit vectors and unrolling, so LLVM's costly passes have nothing to add.
_PASSES = ("sroa", "instruction_combine", "simplify_cfg")
_COMPILER = repr((llvmlite.__version__, llvm.llvm_version_info, _PASSES, "unique symbols"))

_compiles = 0


def compile_count() -> int:
    """How many modules LLVM has compiled in this process. Hits of the caches do not count."""
    return _compiles


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    if triple.partition("-")[0] != llvm.get_process_triple().partition("-")[0]:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _passes() -> Any:
    """LLVM's pass manager. All modules share it, as llvmlite never frees one."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    for name in _PASSES:
        getattr(passes, f"add_{name}_pass")()
    return passes


def object_code(ir: str, target: Target, names: Mapping[str, str]) -> bytes:
    """Compile IR, in which the functions in `names` get their new names."""
    machine = _machine(target.triple, target.cpu, target.features)
    with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        module.triple = target.triple
        module.data_layout = str(machine.target_data)
        for old, new in names.items():
            module.get_function(old).name = new
        module.verify()
        builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
        _passes().run(module, builder)
        return bytes(machine.emit_object(module))


def _symbol(name: str, key: str) -> str:
    """A name that no other module has, so that an export can link them all together."""
    return f"{name}_{key[:24]}"


def _cached_object_code(ir: str, name: str, target: Target, key: str) -> bytes:
    global _compiles
    log = config.logger("kernels")
    if (code := disk_cache.load(key)) is not None:
        log.info("loaded %s (%s) from the disk cache", name, key[:12])
        return code
    start = time.perf_counter()
    code = object_code(ir, target, {name: _symbol(name, key)})
    _compiles += 1
    log.info("compiled %s (%s) in %.0f ms", name, key[:12], 1e3 * (time.perf_counter() - start))
    log.debug("%s", ir)
    disk_cache.store(key, code)
    return code


def compile_ir(ir: str, name: str, target: Target) -> Module:
    """Compile IR to object code for its function `name`, unless the disk cache has it."""
    facts = _COMPILER, target.triple, target.cpu, target.features, name, ir
    key = hashlib.sha256("\n".join(facts).encode()).hexdigest()
    with locks.COMPILE:
        return Module(_symbol(name, key), _cached_object_code(ir, name, target, key))
