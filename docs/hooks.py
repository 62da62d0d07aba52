"""MkDocs hooks. They let one Markdown source serve both the repository and the site.

The README becomes the home page, and each linked file outside docs/ gets a page that shows it. A
comment such as `<!-- generated: commands -->` is replaced by text that is made from the code.
"""

import argparse
import functools
import importlib
import inspect
import json
import posixpath
import re
import typing
from pathlib import Path

import griffe
import pydantic
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

from fnpar.cli.main import _parser
from fnpar.experiments.config import Config, Contender, shipped_configs

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#\s]+")


def on_files(files, config):
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    shown = set()

    def relink(page, match):
        """From a link that is right in the repository to one that is right on the site."""
        folder = "" if page.src_uri == "index.md" else posixpath.dirname(f"docs/{page.src_uri}")
        path = posixpath.normpath(posixpath.join(folder, match[0]))
        if path == "README.md":
            target = "index.md"
        elif path.startswith("docs/"):
            target = path.removeprefix("docs/")
        elif not path.startswith(("..", "/")) and (ROOT / path).is_file():
            shown.add(path)
            target = _page_of(path)
        else:
            target = f"missing/{path}"  # MkDocs reports it.
        return posixpath.relpath(target, posixpath.dirname(page.src_uri) or ".")

    for page in files.documentation_pages():
        text = re.sub(r"<!-- generated: (.*) -->", _generate, page.content_string)
        page.content_string = LINK.sub(functools.partial(relink, page), text)
    for path in sorted(shown):
        language = {".py": "python", ".sbatch": "sh"}.get(Path(path).suffix, Path(path).suffix[1:])
        text = f"# {path}\n\n````{language}\n{(ROOT / path).read_text('utf-8')}\n````\n"
        files.append(File.generated(config, _page_of(path), content=text))
    return files


def _page_of(path):
    return f"repository/{path.lstrip('.')}.md"  # MkDocs leaves hidden names out.


def _generate(match):
    if match[1].startswith("fnpar."):
        names = sorted(importlib.import_module(match[1]).__all__, key=str.swapcase)
        return "\n\n".join(f"::: {match[1]}.{name}" for name in names)
    parts = {"commands": _commands, "keys": _keys, "shipped configs": _shipped}[match[1]]
    return "\n\n".join(parts())


def _commands():
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        parser.formatter_class = functools.partial(argparse.HelpFormatter, width=80)
        yield f"## fnpar {name}\n\n```text\n{parser.format_help()}```"


def _keys():
    for name, field in Config.model_fields.items():
        if section := next(filter(_is_section, _alternatives(field)), None):
            yield f"## `[{name}]`\n\n{_meaning(Config, name)}"
            yield _table(section)
    yield f"### A table in `compare.strategies`\n\n{inspect.getdoc(Contender)}"
    yield _table(Contender)


def _table(section):
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in section.model_fields.items():
        default = "unset" if field.default is None else "required"
        if field.default is not None and not field.is_required():
            default = f"`{json.dumps(field.default, default=dict)}`"
        literals = [k for k in _alternatives(field) if typing.get_origin(k) is typing.Literal]
        choices = ", ".join(f'`"{x}"`' for kind in literals for x in typing.get_args(kind))
        meaning = _meaning(section, key) + (choices and f" One of {choices}.")
        rows.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(rows)


def _alternatives(field):
    return [field.annotation, *typing.get_args(field.annotation)]


def _is_section(kind):
    return inspect.isclass(kind) and issubclass(kind, pydantic.BaseModel)


def _meaning(section, key):
    """The string under the field's declaration."""
    owner = next(kind for kind in section.__mro__ if key in inspect.get_annotations(kind))
    docstring = _source(inspect.getmodule(owner))[owner.__name__][key].docstring
    if not docstring:
        raise PluginError(f"{owner.__name__}.{key} needs a docstring, for the config's reference.")
    return " ".join(docstring.value.split())


@functools.cache
def _source(module):
    return griffe.visit(module.__name__, Path(module.__file__), inspect.getsource(module))


def _shipped():
    rows = ["| Config | What it trains |", "|---|---|"]
    for name in shipped_configs():
        opening = (ROOT / f"configs/{name}.toml").read_text("utf-8").partition("\n#\n")[0]
        summary = " ".join(line.removeprefix("# ") for line in opening.splitlines())
        rows.append(f"| [`{name}`](../../configs/{name}.toml) | {summary} |")
    yield "\n".join(rows)
