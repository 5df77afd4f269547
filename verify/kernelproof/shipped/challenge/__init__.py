"""What the challenge's boards share, with one another and with those of open models."""
