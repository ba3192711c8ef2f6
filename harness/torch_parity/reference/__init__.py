"""What a case's outputs should be: by `torch.nn`'s own modules, and by equations whose steps can be replaced."""
