"""Attention for two KV heads in one launch of warpgroup products."""
