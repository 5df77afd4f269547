"""The boards that ship beside the challenge's. Like anybody's, they use only `kernelproof.plugin`."""
