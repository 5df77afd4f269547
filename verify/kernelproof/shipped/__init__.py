"""The boards that come with kernelproof. Each folder with a `cases.py` is one, and uses only `kernelproof.plugin`."""
