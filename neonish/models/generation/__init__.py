"""Generating tokens and text with a language model."""
