"""The bits of a type's `__flags__` that the tracer reads."""

SEQUENCE = 1 << 5
MAPPING = 1 << 6
IMMUTABLE_TYPE = 1 << 8
MATCHES_ITSELF = 1 << 22
