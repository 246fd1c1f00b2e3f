"""`Tensor`: making one, and exchanging arrays with other libraries."""
