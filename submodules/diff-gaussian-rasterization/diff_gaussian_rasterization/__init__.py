"""A differentiable rasterizer for 3D Gaussian splats."""
