"""What to compute and where. Pure arithmetic: no pixels, compilers or clusters."""
