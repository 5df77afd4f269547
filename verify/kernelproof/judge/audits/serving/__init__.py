"""The serving audit: a real SGLang or vLLM engine with and without the kernels."""
