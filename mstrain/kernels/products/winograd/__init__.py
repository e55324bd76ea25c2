"""Winograd's minimal filtering, for convolutions of stride 1 and their gradients.

A block of m x m results of a 3x3 filter takes (m + 2)^2 multiplications for each pair of channels, not 9 m^2. Inputs and
filters are transformed to (m + 2)^2 points, each point is one matrix product on the register tile, and the sums are
transformed back. Along one axis, it is m + 2 in place of 3 m. A larger filter is cut into pieces of three taps.
"""
