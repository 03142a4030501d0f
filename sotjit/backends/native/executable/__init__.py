"""The compiler's output, which is plain data, and the terms in which steps describe themselves."""
