"""Building blocks for compiled code: the decorators, SIMD vectors, metrics, sorting and top-k."""
