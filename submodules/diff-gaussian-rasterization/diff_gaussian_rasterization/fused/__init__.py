"""Training without autograd: the optimizer state, the fused step and the forward-only renderer."""
