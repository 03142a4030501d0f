"""The operating system and this process: cores, locks, signals and system calls."""
