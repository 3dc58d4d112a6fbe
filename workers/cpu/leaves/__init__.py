"""Generators of leaves. A leaf's module has `build(unit, variant)`, giving a function for Numba.

Loops over tiles are plain Python that Numba compiles. A tile is generated from its parameters, in
terms of `vector.Vector`, and enters Numba as an intrinsic. A warm start imports none of this.
"""
