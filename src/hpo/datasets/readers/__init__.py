"""Lists a dataset's images by the keys of `data`. Folders and tables both give a `Manifest`."""
