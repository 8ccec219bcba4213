"""Scripts that measure neonish beside its peers. README.md lists them."""
