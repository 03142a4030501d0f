"""Names of dtypes, in the groups that ops and primitives accept."""

FLOATS = ("float32", "float64")
INTEGERS = ("int32", "int64")
NUMBERS = (*FLOATS, *INTEGERS)
DTYPES = (*NUMBERS, "bool")  # Those that can be computed in.
HALVES = ("float16", "bfloat16")  # Only for storage: their one primitive is `cast`.
STORED = (*DTYPES, *HALVES, "int8", "uint8", "int16")
ITEM_SIZES = dict(float32=4, float64=8, int32=4, int64=8, bool=1, float16=2, bfloat16=2)
UNDEFINED = "unknown"  # Of a result that is no dense tensor, or has no memory.
