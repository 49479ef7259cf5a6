"""`fit`: an agent's updates driven from Python, in chunks, on one device or several."""
