"""Computing a plan: bands, halo exchange, executors, leaves and file formats."""
