"""The benchmark: shardstore beside in-RAM loaders and other libraries. See `python -m tools.bench --help`."""
