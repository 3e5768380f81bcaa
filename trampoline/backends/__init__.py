"""Backends that stock torch lacks, and the names that select them."""
