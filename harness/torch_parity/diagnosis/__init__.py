"""Why an output is wrong: known causes, the search among them, traces, and the error's pattern."""
