"""SIMD kernels for PyTensor's Numba backend, generated as LLVM IR with explicit vector types."""
