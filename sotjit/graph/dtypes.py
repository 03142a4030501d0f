"""Names of dtypes, in the groups that ops and primitives accept."""

FLOATS = ("float32", "float64")
INTEGERS = ("int32", "int64")
NUMBERS = (*FLOATS, *INTEGERS)
DTYPES = (*NUMBERS, "bool")  # The dtypes that primitives compute in.
HALVES = ("float16", "bfloat16")
NARROW_INTEGERS = ("int8", "uint8", "int16")
NARROW = (*HALVES, *NARROW_INTEGERS)  # These are only stored, moved and cast.
STORED = (*DTYPES, *NARROW)
COMPLEX = ("complex64", "complex128")  # Primitives hold these as pairs of floats.
ITEM_SIZES = dict(float32=4, float64=8, int32=4, int64=8, bool=1)
ITEM_SIZES |= dict(float16=2, bfloat16=2, int8=1, uint8=1, int16=2, complex64=8, complex128=16)
UNDEFINED = "unknown"  # The dtype of a result that is not a dense, allocated tensor.


def real_of(dtype: str) -> str:
    """The dtype of a complex dtype's parts. Any other dtype is its own."""
    return FLOATS[COMPLEX.index(dtype)] if dtype in COMPLEX else dtype


def complex_of(dtype: str) -> str:
    return COMPLEX[FLOATS.index(dtype)]
