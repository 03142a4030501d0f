"""The graph of tensor operations: all that a backend sees of a traced program."""
