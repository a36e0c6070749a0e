"""Turning a command's output into what a person would have seen on the screen. No I/O."""

from __future__ import annotations

import re

ROWS, COLUMNS = 50, 160

_LONGEST_LINE = 16_384  # A longer one is passed on unfinished, and can no longer be redrawn.
_LONGEST_ESCAPE = 4096
_LONGEST_ACCIDENT = 200  # So many printable characters in a row are text, even between binary data.
_USUAL_DISPLAY = 10  # lines
_HIDE_CURSOR = "\x1b[?25l"
_BINARY = "[binary output omitted; redirect it to a file]\n"

# The forms of ECMA-48: a control sequence, a string such as a title or a link, and the short ones.
_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\a\x1b\n]*(?:\a|\x1b\\)|[ -/]*[0-~])?"
_UNFINISHED_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|[\]PX^_][^\a\x1b\n]*\x1b?|[ -/]*)\Z")
_STYLE = re.compile(r"\x1b\[[0-9;:]*m")
_CONTROL = re.compile(rf"([\r\b\a\x0e\x0f]|{_ESCAPE})")
_MOVEMENT = re.compile(r"\x1b\[([0-9]{0,4})(?:;([0-9]{0,4}))?([A-HJKf])")
_CLEAN_ENDING = re.compile(r"[^\0-\x08\x0e-\x1a\x1c-\x1f\ufffd]*")
_CLEAN_LINES = re.compile(r"(?:[^\0\n\ufffd]*\n)*")
# More lines than a program's longest message has, as in a log with a few damaged places.
_LONG_TEXT = re.compile(r"(?<=\n)((?:[^\0\n\ufffd]*\n){100,})")


class Screen:
    """Holds back the lines that a command may still redraw, and passes on the rest.

    That is the unfinished line alone, until the command hides the cursor or moves it up. From then on it is
    as many lines as the cursor may reach back.
    """

    def __init__(self) -> None:
        self._lines = [""]
        self._row = self._column = 0
        self._reach = 0
        self._top: int | None = None  # The screen's first row, once the command has addressed it.
        self._undecided = ""  # Half an escape sequence, or what followed binary data.
        self._in_binary = False

    @property
    def held(self) -> str:
        """What is on the screen, but has not been passed on."""
        text = "\n".join(self._lines[: self._row + 1])
        text += "".join(f"\n{line}" for line in self._lines[self._row + 1 :]).rstrip("\n")
        return text + _CONTROL.sub("", self._undecided) if self._in_binary else text

    def write(self, output: str) -> str:
        """Show `output`, and return the text that nothing can change any more."""
        if not _is_binary(output):
            return self._write(output)
        return "".join(map(self._write, filter(None, _LONG_TEXT.split(output))))

    def _write(self, output: str) -> str:
        text, self._undecided = self._undecided + output, ""
        if _is_binary(output):
            text = self._omit_binary(text)
        else:
            self._in_binary = False
            if "\x1b" in text and (half := _UNFINISHED_ESCAPE.search(text, len(text) - _LONGEST_ESCAPE)):
                text, self._undecided = text[: half.start()], half[0]
        self._show(text)
        return self._settle()

    def _omit_binary(self, text: str) -> str:
        """Leave out all from the first line with binary data to the last character that is not text."""
        before = text[: _length(_CLEAN_LINES, text)]
        self._undecided = text[len(text) - _length(_CLEAN_ENDING, text[::-1]) :]
        if self._in_binary and len(before) < _LONGEST_ACCIDENT:
            return ""
        self._in_binary = True
        return before + ("\n" if self._lines[self._row] and not before else "") + _BINARY

    def _show(self, text: str) -> None:
        # Searching for one character is many times faster than any pattern, and most output has none.
        if "\x1b" in text:
            text = _STYLE.sub("", text)
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        # Grep and compilers erase the rest of the line after each colour. At the end, that does nothing.
        plain = text.replace("\x1b[K", "") if "\x1b" in text and self._is_at_end() else text
        if not any(character in plain for character in "\r\x1b\b\a"):
            self._print(plain, self._reach + 1)
            return
        for index, piece in enumerate(_CONTROL.split(text)):
            if index % 2:
                self._obey(piece)
            elif piece:
                self._print(piece, -1)

    def _is_at_end(self) -> bool:
        return self._row == len(self._lines) - 1 and self._column == len(self._lines[-1])

    def _print(self, text: str, splits: int) -> None:
        """Only the last `splits` line breaks need to be found, if the rest is about to be settled."""
        lines = self._lines
        while not self._is_at_end():
            line, newline, text = text.partition("\n")
            old, start = lines[self._row].ljust(self._column), self._column
            self._column += len(line)
            lines[self._row] = old[:start] + line + old[self._column :]
            if not newline:
                return
            if old[self._column :].isspace():  # Spaces that rubbed out a longer frame.
                lines[self._row] = old[:start] + line
            self._move(self._row + 1, 0)
        lines[-1:] = (lines[-1] + text).rsplit("\n", splits)
        self._row, self._column = len(lines) - 1, len(lines[-1])

    def _obey(self, control: str) -> None:
        if control == "\r":
            self._column = 0
        elif control == "\b":
            self._column = max(self._column - 1, 0)
        elif control == _HIDE_CURSOR:
            self._reach = max(self._reach, _USUAL_DISPLAY)
        elif match := _MOVEMENT.fullmatch(control):
            self._obey_sequence(match[3], int(match[1] or 0), int(match[2] or 0))

    def _obey_sequence(self, letter: str, first: int, second: int) -> None:
        row, column, count = self._row, self._column, first or 1
        match letter:
            case "A" | "F":
                self._reach = min(max(self._reach, len(self._lines) - 1 - row + count), ROWS)
                self._move(row - min(count, ROWS), column if letter == "A" else 0)
            case "B" | "E":
                self._move(min(row + count, len(self._lines)), column if letter == "B" else 0)
            case "C":
                self._move(row, column + count)
            case "D":
                self._move(row, column - count)
            case "G":
                self._move(row, count - 1)
            case "H" | "f":
                self._move(self._screen_top() + min(count, ROWS) - 1, second - 1)
            case "J" if first == 2:
                top = self._screen_top()
                self._lines[top:] = [""] * (len(self._lines) - top)
            case "J" if first == 0:
                self._lines[row:] = [self._lines[row][:column]]
            case "K":
                line = self._lines[row]
                self._lines[row] = {0: line[:column], 1: " " * column + line[column:]}.get(first, "")

    def _screen_top(self) -> int:
        if self._top is None:  # What came before counts as scrolled away, so `clear` loses nothing.
            self._top = len(self._lines) - (not self._lines[-1])
            self._reach = ROWS
            self._move(self._top, 0)
        return max(self._top, len(self._lines) - ROWS)

    def _move(self, row: int, column: int) -> None:
        self._row = max(row, 0)
        self._lines += [""] * (self._row + 1 - len(self._lines))
        self._column = max(min(column, max(len(self._lines[self._row]), COLUMNS)), 0)

    def _settle(self) -> str:
        lines = self._lines
        if len(lines[self._row]) > _LONGEST_LINE:
            self._lines, self._row, self._column, self._top = [""], 0, 0, None
            return "\n".join(lines)
        count = max(len(lines) - 1 - self._reach, 0)
        self._lines, self._row = lines[count:], max(self._row - count, 0)
        if self._top is not None:
            self._top = max(self._top - count, 0)
        return "\n".join([*lines[:count], ""])


def _is_binary(text: str) -> bool:
    """A lone NUL is a separator, as from `find -print0`, and bad bytes alone are text in another encoding."""
    if "\0" in text:
        return "\0\0\0" in text or "\ufffd" in text
    return "\ufffd" in text and any(character in text for character in "\1\2\3\4\5\6")


def _length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0
