"""The consumer of the attention kernel on GPUs with tensor memory and `tcgen05` matmuls."""
