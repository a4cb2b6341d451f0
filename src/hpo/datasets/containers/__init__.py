"""Data with the images inside: archives, Parquet, arrays. Each is written out as a folder, and then read as one."""
