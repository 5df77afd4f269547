"""What runs in the judged process."""
