from mstrain.passes.layout.views import permuted  # noqa: F401
