"""What runs on every call: the hook, the trampoline and the cache."""
