"""Helpers that know nothing of attention or caches, so any layer may use them."""
