"""Finds case folders, and reads what they hold."""
