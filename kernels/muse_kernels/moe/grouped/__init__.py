"""The routed experts for prefill: a grouped GEMM on the streaming kernel's weights."""
