"""`%load_ext tensortap.ipython` records each cell that trains, and shows its verdict under it."""

from tensortap.sdk.cells import load_ipython_extension, unload_ipython_extension

__all__ = ["load_ipython_extension", "unload_ipython_extension"]
