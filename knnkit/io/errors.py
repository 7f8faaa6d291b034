"""The exception for a file that cannot be read or written."""

import os

type PathLike = str | os.PathLike[str]


class FileError(ValueError):
    """A file cannot be read or written.

    Attributes
    ----------
    path : str
    problem : str
        The cause and the remedy.
    line : int or None
        The 1-based line of a text file, or the row of a worksheet.
    """

    def __init__(self, path: PathLike, problem: str, line: int | None = None) -> None:
        super().__init__(path, problem, line)  # Pickling restores the exception from these arguments.
        self.path = os.fspath(path)
        self.problem = problem
        self.line = line

    def __str__(self) -> str:
        location = self.path if self.line is None else f"{self.path}, line {self.line}"
        return f"{location}: {self.problem}"


def format_option(name: str, value: object = None) -> str:
    """Return an option as both a keyword argument and a command-line flag."""
    flag = name.replace("_", "-")
    if value is None:
        return f"{name}= / --{flag}"
    if isinstance(value, bool):
        return f"{name}={value} / --{flag if value else 'no-' + flag}"
    return f"{name}={value!r} / --{flag} {"''" if value == '' else value}"
