"""The backward pass of attention with no cache."""
