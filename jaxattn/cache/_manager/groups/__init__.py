"""Each kind of pool that a `CacheManager` keeps, as a `GroupManager`."""
