"""Backbones from outside hpo: `timm/NAME` and `hf/OWNER/NAME`.

`catalogue`, `hub` and `published` serve the driver, and import torch only where they must.
"""
