"""The serving audit: a real SGLang Engine with and without the kernels."""
