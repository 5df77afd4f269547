"""The challenge's loads, and the SGLang that is its baseline."""

# A load's name -> (requests, tokens of each).
LOADS = {
    "decode 1": (1, 1),
    "decode 16": (16, 1),
    "decode 32": (32, 1),
    "verify 1": (1, 8),
    "verify 16": (16, 8),
    "verify 32": (32, 8),
}
SGLANG_VERSION = "0.5.23"  # the first release with the Muse ops, and the closest to the challenge's commit
SGLANG_MODULES = ("sglang", "sgl_kernel", "flashinfer")
DECODE_LOOP = "kernelproof.shipped.muse_decode_layer.decode_loop:DecodeLoop"
