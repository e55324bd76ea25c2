"""Ops that call the CPU kernels. Only the fusion pass creates their nodes, and all their names start with `PREFIX`."""

PREFIX = "Served"
