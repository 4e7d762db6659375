"""Reading an operator's schema, such as `scale(Tensor x, float by=2.0, *, bool exact=False) -> Tensor`."""

import ast
import re
from inspect import Parameter, Signature

_SCHEMA = re.compile(r"\s*(?P<name>[\w:.]*)\s*\((?P<arguments>.*?)\)\s*->\s*\S.*", re.DOTALL)
# Commas inside a list, an alias annotation or a string separate nothing.
_ARGUMENT = re.compile(r"""(?:\[[^\]]*\]|\([^)]*\)|"[^"]*"|'[^']*'|[^,])+""")
_DECLARATION = re.compile(r"(?P<type>\S.*?)\s+(?P<name>\w+)\s*(?:=\s*(?P<default>.+))?", re.DOTALL)


def parse_schema(schema: str) -> tuple[str, Signature]:
    """The name in a schema, which may be empty, and its arguments as a Python signature."""
    whole = _SCHEMA.fullmatch(schema)
    if whole is None:
        raise RuntimeError(f"expected a schema like 'name(Tensor x) -> Tensor', got {schema!r}")
    parameters = []
    keyword_only = False
    for argument in filter(None, map(str.strip, _ARGUMENT.findall(whole["arguments"]))):
        if argument == "*":
            keyword_only = True
            continue
        declared = _DECLARATION.fullmatch(argument)
        if declared is None:
            raise RuntimeError(f"expected a type and a name, got {argument!r} in the schema {schema!r}")
        default = Parameter.empty if declared["default"] is None else ast.literal_eval(declared["default"])
        kind = Parameter.KEYWORD_ONLY if keyword_only else Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(Parameter(declared["name"], kind, default=default, annotation=declared["type"]))
    return whole["name"], Signature(parameters, __validate_parameters__=False)
