"""The equations, as steps that noise and faults can wrap."""
