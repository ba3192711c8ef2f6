"""From folders or arrays to a `Case` in one canonical form. Nothing here imports torch."""
