"""The compiler's output as plain data, and the descriptors and formulas that it is made of."""
