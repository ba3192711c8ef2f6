"""`parity audit`, `parity init` and `parity reference`."""
