"""A Griffe extension that prepares the docstrings for the API reference."""

import re
import sys
from pathlib import Path

import griffe

sys.path.append(str(Path(__file__).parents[1]))

from tests.promises.surface import INTERNAL

DOCTEST = re.compile(r"^( *)>>> .*(\n *\S.*)*", re.MULTILINE)


class Reference(griffe.Extension):
    def on_instance(self, *, obj, **kwargs):
        """Markdown would take a doctest for a quotation, and show reStructuredText's `::`."""
        if obj.docstring:
            text = re.sub(r" *# doctest:.*", "", obj.docstring.value).replace("::\n", ":\n")
            obj.docstring.value = DOCTEST.sub(r"\1```pycon\n\g<0>\n\1```", text)

    def on_class(self, *, cls, **kwargs):
        """Leaves out what is not promised, and fields that the class's docstring describes.

        What a constructor assigns to `self` is not promised unless it has a docstring.
        """
        hidden = INTERNAL.get(cls.name, set())
        sections = cls.docstring.parse("google", warnings=False) if cls.docstring else []
        described = {a.name for s in sections if s.kind.value == "attributes" for a in s.value}
        has_own_constructor = "__init__" in cls.members and "dataclass" not in cls.labels
        for name, member in list(cls.members.items()):
            is_bare = member.is_attribute and not member.docstring
            is_detail = "instance-attribute" in member.labels and has_own_constructor
            if name in hidden or (is_bare and (name in described or is_detail)):
                cls.del_member(name)
        if constructor := cls.members.get("__init__"):
            kept = [p for p in constructor.parameters if p.name not in hidden]
            constructor.parameters = griffe.Parameters(*kept)
