"""The `gpu` backend: cuDNN, cuBLASLt and our own CUDA kernels, replayed as CUDA graphs."""
