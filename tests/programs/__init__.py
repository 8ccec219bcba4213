"""Random programs, run eagerly on `cpu` in float64 and compiled on another backend."""
