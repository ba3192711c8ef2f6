"""Summaries, JSON, JUnit and HTML, all made from the types in `results/`."""
