"""The leaves. Each writes the Triton source of one launch, with its inlined nodes in it."""
