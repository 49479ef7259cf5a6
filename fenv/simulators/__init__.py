"""A module or folder for each simulator. Each is imported only when one of its ids is made."""
