"""The mechanisms that recipes and tools share. Importing the package itself imports nothing heavy."""
