"""What checks, sweeps and audits find, as plain data that can print itself."""
