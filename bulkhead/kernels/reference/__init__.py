"""The kernels in PyTorch."""
