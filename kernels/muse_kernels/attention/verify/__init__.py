"""Attention for eight draft tokens of each request."""
