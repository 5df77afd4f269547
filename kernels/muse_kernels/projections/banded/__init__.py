"""The tuned projection: a CTA streams a band of the weights into wgmma."""
