"""An English corpus extracted from the Python standard library, for a first run without data or a network."""

import ast
import json
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from bertjax.core.files import write_atomically

DEMO_PROMPTS = (
    "Return true if the file [MASK].",
    "If the key is not found, an exception is [MASK].",
    "The default [MASK] is None.",
    "This method returns a [MASK] of strings.",
)
_EXCLUDED_DIRECTORIES = {"test", "tests", "idle_test", "site-packages", "dist-packages", "encodings", "pydoc_data"}


def write_demo_corpus(path: Path) -> None:
    """Write one document per topic of the language reference, and one per module's docstrings."""
    documents = dict.fromkeys(filter(None, map(_extract_prose, [*topics.values(), *_iterate_stdlib_docstrings()])))
    write_atomically(path, "".join(json.dumps({"text": text}) + "\n" for text in documents))


def _iterate_stdlib_docstrings() -> Iterator[str]:
    stdlib_directory = Path(sysconfig.get_path("stdlib"))
    for path in sorted(path for pattern in ("*.py", "*/*.py", "*/*/*.py") for path in stdlib_directory.glob(pattern)):
        if _EXCLUDED_DIRECTORIES.isdisjoint(path.relative_to(stdlib_directory).parts):
            yield "\n\n".join(_extract_docstrings(ast.parse(path.read_bytes())))  # Parsed, never imported.


def _extract_docstrings(node: ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _extract_docstrings(child)


def _extract_prose(text: str) -> str:
    """Unwrap the paragraphs that are mostly letters, dropping tables, separators and code."""
    paragraphs = (" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", text))
    return "\n\n".join(line for line in paragraphs if len(re.findall("[a-zA-Z ]", line)) > 0.9 * len(line) > 20)
