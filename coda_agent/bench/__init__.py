"""`coda-agent bench`: our kernels beside PyTorch's and other libraries'. docs/bench.md has the method."""
