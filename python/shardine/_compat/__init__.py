"""Every use of torch's private modules, functions and attributes.

`tests/python/test_compat.py` states what Shardine assumes of each, and keeps such uses out of the
rest of the package. Accessors are `attrgetter`s, which cost no Python call on a hot path.
"""
