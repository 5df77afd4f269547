"""Linear experts to which each token has any number of edges."""
