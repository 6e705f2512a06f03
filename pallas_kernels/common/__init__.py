"""What all our Mosaic GPU kernels use: their launch, tiles, and operations that Pallas lacks."""
