"""Winograd's minimal filtering, for 3x3 convolutions of stride 1 and their gradients.

A block of m x m results takes (m + 2)^2 multiplications for each pair of channels, not 9 m^2. Inputs and filters are
transformed to (m + 2)^2 points, each point is one matrix product on the register tile, and the sums are transformed back.
"""
