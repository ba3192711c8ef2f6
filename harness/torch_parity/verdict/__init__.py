"""How far rounding can move an output, and whether the user's error is within that."""
