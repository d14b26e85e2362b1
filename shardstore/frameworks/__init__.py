"""What makes a ShardDataset work under a training framework. Nothing else in the package imports these."""
