"""How a compiled program calls Python: the primitive, its transports, the handles and the main thread."""
