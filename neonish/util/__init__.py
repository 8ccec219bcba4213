"""Helpers under the names that neon's scripts import."""
