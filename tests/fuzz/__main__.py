import os
import shutil
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensortap"]):
    from tests.fuzz.targets import TARGETS

target = TARGETS[sys.argv.pop(1)]
# libFuzzer ends the process without Python's clean-up, so every run uses the same folder.
folder = Path(tempfile.gettempdir(), f"tensortap-fuzz-{os.getuid()}-{target.__name__}")
shutil.rmtree(folder, ignore_errors=True)
folder.mkdir(mode=0o700)
atheris.Setup(sys.argv, lambda data: target(data, folder))
atheris.Fuzz()
