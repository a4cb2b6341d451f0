"""What the commands and the Python functions do around a sweep: start, audit, refit, export and submit one."""
