"""The number formats that an implementation may round to."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Format(NamedTuple):
    roundoff: float
    smallest_normal: float


# From the widest to the narrowest.
FORMATS = {
    "float64": Format(2.0**-53, 2.0**-1022),
    "float32": Format(2.0**-24, 2.0**-126),
    "float16": Format(2.0**-11, 2.0**-14),
    "tf32": Format(2.0**-10, 2.0**-126),  # tensor cores may cut the last bits off instead of rounding
    "bfloat16": Format(2.0**-8, 2.0**-126),
}


def storage_type(precision: str) -> str:
    """tf32 is a way to multiply, and its numbers are kept as float32."""
    return "float32" if precision == "tf32" else precision


def numpy_type(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # only now: it takes half as long as importing torch

    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


def round_to(values: Array, precision: str) -> Array:
    """The nearest values that `precision` can hold, in the type of `values`."""
    if precision == "tf32":  # float16's significand with float32's range
        significand, exponent = np.frexp(values)
        rounded: Array = np.ldexp(significand.astype(np.float16).astype(values.dtype), exponent)
        return rounded
    if precision == "bfloat16":  # the upper half of a float32. Its own type would cost the import of ml_dtypes
        bits = values.astype(np.float32).view(np.uint32)
        nearest_even = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16 << 16
        return np.where(np.isnan(values), values, nearest_even.view(np.float32)).astype(values.dtype)
    return values.astype(precision).astype(values.dtype)
