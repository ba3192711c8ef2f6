"""Makes cases of many shapes, has the user's program compute them, and checks them as any other case."""
