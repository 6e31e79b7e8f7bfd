"""The original trainer's import name for the neighbour search."""
