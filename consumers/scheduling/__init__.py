"""The decisions of step 2, as plain objects with no I/O and no locks: what runs next, and which offset is safe."""
