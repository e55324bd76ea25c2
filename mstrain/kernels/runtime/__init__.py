"""Running kernels inside a jitted step: XLA's call, the thread pool, the workspace and the loaded routines."""
