"""At the top of a kit's `site` folder: reads the .pth file there, then runs any sitecustomize.py that it hides."""

import importlib.machinery
import importlib.util
import os
import site
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    if sys.hexversion >= 0x030A0000:  # an image may also have an older Python, for its own tools
        site.addsitedir(here)
    folders = list(dict.fromkeys(map(os.path.abspath, sys.path)))
    behind = folders[folders.index(here) + 1 :]  # one in front may be another kit's, which has started this one
    hidden = importlib.machinery.PathFinder.find_spec(__name__, behind)
    if hidden and hidden.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])


if __name__ == "sitecustomize":
    _start()
