"""A product with aligned INT4 matrices at a model's size, for the linear layer and for the experts."""
