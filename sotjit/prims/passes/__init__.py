"""The compiler passes over primitives. Each takes a `Computation` and returns a new one."""
