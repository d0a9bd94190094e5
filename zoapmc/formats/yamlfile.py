"""YAML parsing for hand-written files: `1e-3` is a number, and a duplicate key is an error."""

import re
from pathlib import Path
from typing import Any

import yaml

from zoapmc.errors import JobError

MAX_BYTES = 4 << 20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000
"""Counted with aliases expanded."""


_NO_BREAK_INDENT = re.compile(rb"(?m)(^|[:,-])( |\xc2\xa0)+")
"""Indentation copied from a web page holds no-break spaces, which YAML takes for text."""


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.YAMLError(f"nested more than {MAX_DEPTH} levels deep")
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        if not hasattr(node, "size"):
            if node.end_mark is None:
                raise yaml.YAMLError("an alias refers to itself")
            node.size = 1 + sum(child.size for child in _get_children(node))
            if node.size > MAX_VALUES:
                raise yaml.YAMLError(f"more than {MAX_VALUES:,} values")
        return node


def _get_children(node: yaml.Node) -> list[Any]:
    if not isinstance(node, yaml.MappingNode):
        return node.value if isinstance(node, yaml.SequenceNode) else []
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1}: duplicate key '{key.value}'")
            seen.add(key.value)
    return [child for pair in node.value for child in pair]


# YAML 1.1 would read `on` and `no` as booleans, `010` as 8, `1:30` as 90 and `1e-3` as text.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(("null", "merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _pattern in {
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"(?:{_pattern})$"), None)


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.reader.ReaderError as error:
        raise JobError(f"{source} is not UTF-8 text, at byte {error.position:,}; save it as UTF-8") from None
    except (yaml.YAMLError, ValueError) as error:
        reason = re.sub(r'in "<(byte|unicode) string>", ', "at ", str(error))
        raise JobError(f"{source} is not valid YAML: {reason}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in the YAML file at `path`."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise JobError(f"Cannot read {path}: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise JobError(f"{path} is larger than {MAX_BYTES >> 20} MB; put arrays in files of their own")
    data = parse_yaml(
        _NO_BREAK_INDENT.sub(lambda match: match[0].replace(b"\xc2\xa0", b" "), text), str(path)
    )
    if not isinstance(data, dict):
        raise JobError(f"{path} should hold keys and values, such as 'seed: 0'")
    return data
