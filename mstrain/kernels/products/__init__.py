"""The ways to compute a matrix product, a convolution or their gradients. Each adds phases to a kernel."""
