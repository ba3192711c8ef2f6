"""Runs any torch code through the steps, so that the one noise model and the causes serve it too."""
