"""Runs one sweep, by joining the packages below this one."""
