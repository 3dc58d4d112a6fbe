"""Leaves for the CPU, generated for the vector unit at hand and compiled by Numba."""
