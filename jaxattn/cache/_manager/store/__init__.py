"""Pages outside the cache: exported, on disk, and described in events."""
