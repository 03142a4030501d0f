import os
import tempfile

os.environ["SOTJIT_STRICT"] = "1"
os.environ["SOTJIT_CHECK_PASSES"] = "1"
_kernels = tempfile.TemporaryDirectory(prefix="sotjit-tests-")
os.environ.setdefault("SOTJIT_CACHE_DIR", _kernels.name)
