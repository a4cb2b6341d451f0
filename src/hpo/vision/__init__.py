"""The image task: its parameters, its starter files and its part of the report."""
