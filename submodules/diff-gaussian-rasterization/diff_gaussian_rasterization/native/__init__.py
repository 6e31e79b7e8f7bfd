"""What the `cuda` and `cpu` back ends share on the Python side: they differ in `Stages` only."""
