"""The Triton kernels. Importing this package does not import Triton; importing `launch` does."""
