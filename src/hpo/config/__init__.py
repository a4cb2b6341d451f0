"""The sweep file: its schema, ranges, conditions and constraints."""
