"""Names of dtypes, in the groups that ops and primitives accept."""

FLOATS = ("float32", "float64")
INTEGERS = ("int32", "int64")
NUMBERS = (*FLOATS, *INTEGERS)
DTYPES = (*NUMBERS, "bool")  # The dtypes that primitives compute in.
HALVES = ("float16", "bfloat16")
NARROW_INTEGERS = ("int8", "uint8", "int16")
NARROW = (*HALVES, *NARROW_INTEGERS)  # These are only stored, moved and cast.
STORED = (*DTYPES, *NARROW)
ITEM_SIZES = dict(float32=4, float64=8, int32=4, int64=8, bool=1)
ITEM_SIZES |= dict(float16=2, bfloat16=2, int8=1, uint8=1, int16=2)
UNDEFINED = "unknown"  # The dtype of a result that is not a dense, allocated tensor.
