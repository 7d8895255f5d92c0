"""A store in a PostgreSQL database. This needs the `postgres` extra."""
