"""Attention for one new token of each request."""
