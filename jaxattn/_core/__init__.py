"""The arrays, masks and checks that attention, backends and the cache all use."""
