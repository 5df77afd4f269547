"""What can be known of a solution without running it."""
