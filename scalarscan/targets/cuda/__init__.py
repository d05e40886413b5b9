"""CUDA kernels: generated as C++, compiled by NVRTC and launched through CuPy."""
