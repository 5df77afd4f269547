"""What the seven pipelines share."""
