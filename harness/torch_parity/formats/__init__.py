"""Array files and number types."""
