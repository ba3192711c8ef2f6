"""`parity audit`, `parity generate`, `parity init` and `parity reference`."""
