"""What kernels are put together from: the register tile, its operands, chains of steps and sums over tasks."""
