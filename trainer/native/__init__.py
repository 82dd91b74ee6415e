"""C++ twins of the fast path's operations between the matrix products, for a CPU. `trainer.fast` is the reference."""
