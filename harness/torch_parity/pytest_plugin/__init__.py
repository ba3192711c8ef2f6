"""Cases as pytest tests. `plugin.py` loads this only in runs that ask for them."""
