"""What the values in a settings file may refer to: variables, inputs and other files."""

import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dotenv import dotenv_values

_REFERENCE = re.compile(r"\$\{([^{}]*)\}")
_VARIABLE = re.compile(r"(?:env:)?([A-Za-z_]\w*|/)(?::-(.*))?", re.DOTALL)
_OPENCODE_REFERENCE = re.compile(r"\{(env|file):([^{}]+)\}")


@dataclass(frozen=True)
class Variables:
    folder: Path  # that holds the file
    inputs: Mapping[str, str]

    @property
    def workspace(self) -> Path:
        parent = self.folder.parent
        in_project = self.folder.name in (".vscode", ".cursor") and parent != Path(os.path.expanduser("~"))
        return parent if in_project else Path.cwd()

    def read_env_file(self, name: str) -> dict[str, str | None]:
        text = _read_text(self.workspace, name, f"envFile {name}")
        return dotenv_values(stream=io.StringIO(text), interpolate=False)

    def expand(self, own: Mapping[str, str | None], text: str) -> str:
        """Fill in each `${...}`. A server's `own` variables come before the host's."""
        editors = {
            "workspaceFolder": str(self.workspace),
            "workspaceFolderBasename": self.workspace.name,
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
            "/": os.sep,
        }

        def substitute(reference: re.Match[str]) -> str:
            whole, inner = reference.group(0, 1)
            if inner.startswith("input:"):
                given = self.inputs.get(inner.removeprefix("input:"))
                if given is None:
                    raise ValueError(f"no value was given for {whole} with --input (in Python, inputs=)")
                return given
            variable = _VARIABLE.fullmatch(inner)
            if variable is None:
                raise ValueError(f"{whole} is not an environment variable; write ${{NAME}}")
            name, default = variable.groups()
            value = own.get(name, os.environ.get(name, editors.get(name)))
            if default is not None:
                return value or default
            if value is None:
                raise ValueError(f"the environment variable {name} is not set")
            return value

        return _REFERENCE.sub(substitute, text)

    def expand_opencode(self, text: str) -> str:
        def substitute(reference: re.Match[str]) -> str:
            kind, name = reference.groups()
            if kind == "env":
                return os.environ.get(name, "")  # as in opencode, where optional keys rely on it
            return _read_text(self.folder, name, reference[0]).strip()

        return _OPENCODE_REFERENCE.sub(substitute, text)


def _read_text(folder: Path, name: str, what: str) -> str:
    try:
        return Path(folder, os.path.expanduser(name)).read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {what}: {error.strerror}") from None
    except UnicodeError:
        raise ValueError(f"cannot read {what}: save it as UTF-8") from None
