"""The tuned GEMM for few tokens: each CTA streams an N tile or two of the weights into wgmma."""
