"""Lossless encodings for values that are transferred between servers."""
