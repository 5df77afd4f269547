"""What a server's plug-in calls: which shapes are served, packing weights as they load, and each step's launches.

These run the same kernels as the public modules, but are no `torch.nn.Module` and go through no operator. A server
captures its own graphs, and must not take packed weights for its own buffers. A call trusts its activations, which
must have at least one token.
"""
