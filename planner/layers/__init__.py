"""Network layers as graph nodes, shared by steps and by imported models."""
