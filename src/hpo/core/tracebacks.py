"""Reads the text of a trial's error: what it says, and which other errors have the same cause."""

import re

_FRAME = re.compile(r'^ *File ".*", line \d+.*(?:\n +.*)*', re.MULTILINE)


def cause_of(error: str) -> str:
    """What errors of one cause share: their stack, and the message after it, less its numbers and ids."""
    places = "".join(frame.partition("\n")[0] for frame in _FRAME.findall(error))
    return places + re.sub(r"\b[0-9a-f]*\d[0-9a-f]*\b", "", _FRAME.split(error)[-1])


def first_line(error: str) -> str:
    """That of the exception after a traceback, or else of the text."""
    return (_FRAME.split(error)[-1].strip() or error.strip()).partition("\n")[0]
