"""One module for each way of cheating. docs/threats.md describes them."""
