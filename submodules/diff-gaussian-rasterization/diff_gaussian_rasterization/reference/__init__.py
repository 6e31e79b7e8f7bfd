"""The back end in plain PyTorch: slow, readable, and the judge of the other two."""
