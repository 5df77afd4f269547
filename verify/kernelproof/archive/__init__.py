"""Records, checksums, the audit, bundling and publishing. Nothing here imports torch."""
