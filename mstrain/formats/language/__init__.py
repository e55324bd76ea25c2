"""The graphs of Transformer decoders and encoders, for the formats that hold a configuration and weights but no graph.

Weights go by the names that Transformers gives them, and matrices are [outputs, inputs].
"""
