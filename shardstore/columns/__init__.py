"""Many samples to columns and back, and the schema."""
