"""The sweep folder: a SQLite ledger, checkpoints, and a lock."""
