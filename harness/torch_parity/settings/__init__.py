"""The settings of a case, and parity.toml."""
