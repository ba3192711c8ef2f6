"""Text, JSON and HTML, all made from the types in `results.py`."""
