"""The bare attention operator: queries, keys and values in, and no weights."""
