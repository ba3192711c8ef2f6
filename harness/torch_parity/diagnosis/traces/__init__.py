"""Lines a user's own dumps up with the reference's intermediate values, to find the first wrong step."""
