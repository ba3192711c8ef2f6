"""What a case is compared with: one `Model` for each kind."""
