"""Finding the layers that JAX spells as arithmetic.

`passes.recognize` matches the few spellings that exporters write into files. A jaxpr has no such habits, so here layers are
told by what they compute, while the graph is being built and every value has a shape.
"""
