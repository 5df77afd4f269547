"""The product for a few tokens, with no ring."""
