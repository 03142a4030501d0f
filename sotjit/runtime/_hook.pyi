from typing import Any

class Entry:
    """Calling it runs `_target` through `_site`, unless `_is_debugging()`."""

    _target: Any
    _site: Any
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

def cache_hits() -> int:
    """How often a cached fragment has run in this process."""

def is_installed() -> bool:
    """Whether the interpreter now evaluates frames through our hook."""
