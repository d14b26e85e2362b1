"""One module for each library. Peers run in an environment without shardstore, so only `ours` may import it."""
