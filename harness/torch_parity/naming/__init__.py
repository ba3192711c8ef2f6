"""What each exported array is, by its name."""
