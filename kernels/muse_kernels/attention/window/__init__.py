"""The tuned kernel for a few new tokens with a sliding window, where all that counts is latency."""
