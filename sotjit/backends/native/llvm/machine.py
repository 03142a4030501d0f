"""The host CPU, and the way from LLVM IR text to machine code for it."""

from __future__ import annotations

import functools
import hashlib
import os
import threading
import time
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from sotjit import config
from sotjit.backends.native.llvm import cache

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()


def _host_features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot ask every system; the CPU's name then implies them.
        return ""


def instruction_set(triple: str, features: str) -> tuple[str, int, int]:
    """The name of the widest vector extension, its bytes per register and its registers."""
    present = features.split(",")
    if triple.startswith(("aarch64", "arm64")):
        return "NEON", 16, 32
    if "+avx512f" in present:
        return "AVX-512", 64, 32
    if "+avx2" in present:
        return "AVX2", 32, 16
    return "baseline", 16, 16


TRIPLE: str = llvm.get_process_triple()
CPU: str = llvm.get_host_cpu_name()
FEATURES = _host_features()
INSTRUCTION_SET, VECTOR_BYTES, VECTOR_REGISTERS = instruction_set(TRIPLE, FEATURES)

# Kernels arrive with explicit vectors and unrolling, so LLVM's costly passes have nothing to add.
_PASSES = ("sroa", "instruction_combine", "simplify_cfg")
_FINGERPRINT = repr((TRIPLE, CPU, FEATURES, llvmlite.__version__, llvm.llvm_version_info, _PASSES))

_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
_libraries: dict[str, Any] = {}
_symbols: dict[str, int] = {}
_compiles = 0


def lanes(itemsize: int) -> int:
    return VECTOR_BYTES // itemsize


def describe() -> str:
    return f"{CPU} with {INSTRUCTION_SET} ({8 * VECTOR_BYTES}-bit vectors)"


def compile_count() -> int:
    """How many modules LLVM has compiled in this process. Hits of the caches do not count."""
    return _compiles


@functools.cache
def _target(triple: str, cpu: str, features: str) -> Any:
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=2, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(suppress_errors=True)


def object_code(ir: str, triple: str = TRIPLE, cpu: str = CPU, features: str = FEATURES) -> bytes:
    target = _target(triple, cpu, features)
    with llvm.create_context() as context, llvm.parse_assembly(ir, context) as module:
        module.triple = triple
        module.data_layout = str(target.target_data)
        module.verify()
        builder = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options())
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_global_dead_code_eliminate_pass()
        for name in _PASSES:
            getattr(passes, f"add_{name}_pass")()
        passes.run(module, builder)
        return bytes(target.emit_object(module))


def _cached_object_code(ir: str, key: str, label: str) -> bytes:
    global _compiles
    log = config.logger("kernels")
    if (code := cache.load(key)) is not None:
        log.info("loaded %s (%s) from the disk cache", label, key[:12])
        return code
    start = time.perf_counter()
    code = object_code(ir)
    _compiles += 1
    log.info("compiled %s (%s) in %.0f ms", label, key[:12], 1e3 * (time.perf_counter() - start))
    log.debug("%s", ir)
    cache.store(key, code)
    return code


def compile_ir(ir: str, *names: str) -> tuple[int, ...]:
    """The addresses of the named functions of a module. They last as long as the process."""
    key = hashlib.sha256(f"{_FINGERPRINT}{names}{ir}".encode()).hexdigest()
    with _lock:
        if key not in _libraries:
            library = llvm.JITLibraryBuilder().add_current_process()
            library.add_object_img(_cached_object_code(ir, key, ", ".join(names)))
            for symbol in _symbols.items():
                library.import_symbol(*symbol)
            for name in names:
                library.export_symbol(name)
            _libraries[key] = library.link(_linker(), key)
        return tuple(_libraries[key][name] for name in names)


def define_symbol(name: str, address: int) -> None:
    """Let modules refer to `address` as the external `name`, which keeps it out of the cache."""
    _symbols[name] = address
