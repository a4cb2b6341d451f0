"""Progress, tables and plain lines, for a terminal, a log or a notebook."""
