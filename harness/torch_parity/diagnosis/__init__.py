"""Why an output is wrong: known causes, the search among them, the error's pattern, and the audit of a suite."""
