"""Turns the examples of a page into one program that does what a reader would do with them, in their order."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from decimal import Decimal

from tests.support import REPOSITORY

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_ELLIPSIS_OR_DECIMAL = re.compile(r"(\.\.\.|\d+\.\d+)")
_FILE = re.compile(r"# (\w+\.py)\n")
_HELPERS = '''
import pathlib as _pathlib, subprocess as _subprocess

def _shell(command):
    """These two exit with 1 when they have found something."""
    done = _subprocess.run(command, shell=True, stderr=_subprocess.STDOUT)
    assert done.returncode in ((0, 1) if command.split()[1] in ("diagnose", "diff") else (0,)), command
'''


@dataclass(frozen=True)
class Page:
    """Attributes:
    section: The heading of the one section to run. By default, the whole page is run.
    before, after: Python that sets up what the page takes for granted, and that checks what it has left.
    instead: Text of the examples, with what stands in for it here.
    left_out: The beginnings of commands or examples that are not run, each with the reason.
    """

    path: str
    before: str = ""
    after: str = ""
    instead: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    section: str = ""

    def text(self) -> str:
        whole = (REPOSITORY / self.path).read_text()
        return whole.split(f"\n## {self.section}\n")[1].split("\n## ")[0] if self.section else whole

    def blocks(self) -> list[tuple[str, str]]:
        return _BLOCK.findall(self.text())

    def examples(self) -> list[tuple[str, str]]:
        """Each command is an example of its own. Files come first, since a page may show one after its use."""
        found = [
            (language, example)
            for language, text in self.blocks()
            for example in (text.splitlines() if language == "sh" else [text])
        ]
        return sorted(found, key=lambda example: not _FILE.match(example[1]))

    def is_run(self, example: str) -> bool:
        return not example.startswith(tuple(self.left_out))

    def program(self) -> str:
        steps = [_step(language, text) for language, text in self.examples() if self.is_run(text)]
        program = "\n".join([_HELPERS, self.before, *steps, self.after])
        for text, stand_in in self.instead.items():
            assert text in program, text
            program = program.replace(text, stand_in)
        return program

    def assert_shown_output(self, printed: str) -> None:
        """Each line of a `text` block was printed, wrapped or not. `...` stands for anything."""
        for language, text in self.examples():
            for line in text.splitlines() if language == "text" and self.is_run(text) else ():
                assert is_printed(line, printed), f"{self.path} shows {line!r}, but this was printed: {printed}"


def is_printed(line: str, printed: str) -> bool:
    """The examples are seeded, but another processor may round a decimal's last digit the other way."""
    parts = _ELLIPSIS_OR_DECIMAL.split(_unwrapped(line))
    return bool(re.search("".join(map(_pattern, parts)), _unwrapped(printed)))


def _unwrapped(text: str) -> str:
    return " ".join(text.replace("tensortap:", "").split())


def _pattern(part: str) -> str:
    if part == "...":
        return ".*?"
    if not _ELLIPSIS_OR_DECIMAL.fullmatch(part):
        return re.escape(part).replace("\\ ", " ?")
    shown = Decimal(part)
    if len(shown.as_tuple().digits) < 2:  # a setting, such as a learning rate of 0.1
        near = [shown]
    else:
        last_digit = Decimal(1).scaleb(shown.as_tuple().exponent)
        near = [shown - last_digit, shown, shown + last_digit]
    forms = {re.escape(f"{form:f}") for number in near for form in (number, number.normalize())}
    return rf"(?<![\d.])(?:{'|'.join(sorted(forms))})(?!\.?\d)"


def _step(language: str, text: str) -> str:
    if named := _FILE.match(text):
        return f"_pathlib.Path({named[1]!r}).write_text({text!r})"
    return {
        "python": text,
        "sh": f"_shell({text!r})",
        "json": f"_pathlib.Path('c.json').write_text({text!r}); _shell('tensortap run --config c.json train.py')",
        "text": "",
        "": "",
    }[language]
