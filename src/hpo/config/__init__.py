"""The sweep file: its settings and its search space."""
