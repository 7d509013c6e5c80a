"""Write docs/api.md from the signatures and docstrings of `latentzero.__all__`.

It reads the source, so annotations appear as they are written.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import latentzero
from latentzero.inference.evaluation import Evaluation

PAGE_PATH = Path(__file__).with_name("api.md")
HEADER = """# API reference

Every public name of `latentzero`. `python docs/make_api.py` generates this page from the docstrings.
[Settings](settings.md) lists the keywords of `train` and `sweep`, and [Logs](logs.md) the keys of the logs.
"""
MAX_SIGNATURE_LENGTH = 100
RESULT_TYPES = [Evaluation]  # Public functions return them, but they are not exported.
# Members for other packages of the library. The fields of Settings have their own page.
OMITTED_MEMBER_PATTERN = re.compile(
    r".*\._.*|Settings\..*|Agent\.(initial_state|step|step_timesteps)|Event\.copy_agent"
)


def parse_definition(value: Any) -> Any:
    """Return the last definition of the name in its module, which follows any overloads."""
    module = ast.parse(inspect.getsource(inspect.getmodule(value)))
    return [node for node in module.body if getattr(node, "name", None) == value.__name__][-1]


def format_signature(name: str, function: ast.FunctionDef) -> str:
    returns = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    if any(ast.unparse(decorator).endswith("property") for decorator in function.decorator_list):
        return name + returns.replace(" ->", ":")
    parameters = re.sub(r"^self(, )?", "", ast.unparse(function.args)).replace("=", " = ")
    if len(signature := f"{name}({parameters}){returns}") <= MAX_SIGNATURE_LENGTH:
        return signature
    return f"{name}(\n    {re.sub(r', (?=\*|\w+: )', ',\n    ', parameters)},\n){returns}"


def format_docstring(node: Any) -> str:
    """Convert the entries of sections such as `Args:` to lists."""
    text = re.sub(r"\n {8,}", " ", ast.get_docstring(node) or "")
    text = re.sub(r"(?m)^Args:\n", "", text)
    text = re.sub(r"(?m)^ {4}([\w*]+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^ {4}", "", text)


def render_function(heading: str, name: str, function: ast.FunctionDef) -> Iterator[str]:
    yield f"{heading} `{name}`"
    yield f"```text\n{format_signature(name, function)}\n```"
    yield format_docstring(function)


def render_class(value: type, definition: ast.ClassDef) -> Iterator[str]:
    name, source_lines = definition.name, inspect.getsource(inspect.getmodule(value)).splitlines()
    yield f"## `{name}`"
    yield format_docstring(definition)
    fields, methods = [], {}
    for node in definition.body:
        match node:
            case ast.AnnAssign(target=ast.Name(id=member)) if is_documented(name, member):
                comment = source_lines[node.end_lineno - 1].partition("  # ")[2]
                fields.append(f"- `{member}: {ast.unparse(node.annotation)}` {comment}".rstrip())
            case ast.FunctionDef(name=member) if is_documented(name, member):
                methods.setdefault(member, node)  # A property's setter follows its getter.
    yield "\n".join(fields)
    for member, node in methods.items():
        yield from render_function("###", f"{name}.{member}", node)


def is_documented(class_name: str, member: str) -> bool:
    return not OMITTED_MEMBER_PATTERN.fullmatch(f"{class_name}.{member}")


def render_page() -> str:
    blocks = [HEADER.rstrip()]
    values = [*(getattr(latentzero, name) for name in latentzero.__all__), *RESULT_TYPES]
    for value in sorted(values, key=lambda value: (inspect.isclass(value), value.__name__)):
        definition = parse_definition(value)
        if inspect.isclass(value):
            blocks += render_class(value, definition)
        else:
            blocks += render_function("##", value.__name__, definition)
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
