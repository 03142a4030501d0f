"""Where each value came from, what must still hold of it, and the code that checks that."""
