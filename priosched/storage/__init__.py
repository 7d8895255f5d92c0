"""Opening a store, on SQLite or PostgreSQL, and its format. Batches and shared limits both use these."""
