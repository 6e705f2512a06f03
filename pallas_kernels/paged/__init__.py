"""The pieces of the paged attention kernel, which `pallas_kernels.attention` launches."""
