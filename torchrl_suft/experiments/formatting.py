"""Formats scores and users' text for display."""


def format_score(score: float) -> str:
    """One decimal, or three digits below 1, where a success rate would otherwise show only one.

    Examples:
        >>> [format_score(score) for score in (1234.56, -2.25, 0.4567, 0.00123)]
        ['1,234.6', '-2.2', '0.457', '0.00123']
    """
    return format(score, ".3g" if 0 < abs(score) < 1 else ",.1f")


def format_text(text: str) -> str:
    r"""Puts a user's text on one line, and escapes the characters that a terminal would interpret.

    Examples:
        >>> print(format_text("two\nlines \x1b[2J"))
        two lines \x1b[2J
    """
    line = " ".join(text.split())
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
