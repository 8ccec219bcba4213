"""Source generation that the host compiler and NVRTC share, and the cache of what they build."""
