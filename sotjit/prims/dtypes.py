"""The dtypes that primitives compute in or store."""

FLOATS = ("float32", "float64")
INTEGERS = ("int32", "int64")
NUMBERS = (*FLOATS, *INTEGERS)
DTYPES = (*NUMBERS, "bool")
HALVES = ("float16", "bfloat16")  # Only for storage: their one primitive is `cast`.
ITEM_SIZES = dict(float32=4, float64=8, int32=4, int64=8, bool=1, float16=2, bfloat16=2)
