"""The tests. Those of one area of the library share a folder."""
