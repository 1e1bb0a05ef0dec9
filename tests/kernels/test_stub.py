"""kernels/_arraystore_kernels.pyi, which mypy trusts, says what the built module does."""

import ast
import sys
from types import ModuleType

import _arraystore_kernels as kernels

from tests.paths import ROOT

STUB = ROOT / "kernels" / "_arraystore_kernels.pyi"
SCALARS = {"int", "float", "bool", "bytes", "None"}


def outline(function):
    """Each argument's name and type, and the result's type. Arrays and containers are all one type here."""

    def kind(annotation):
        return text if (text := ast.unparse(annotation)) in SCALARS else "compound"

    return *((arg.arg, kind(arg.annotation)) for arg in function.args.args), kind(function.returns)


def declared(body, prefix=""):
    for node in body:
        if isinstance(node, ast.FunctionDef):
            yield prefix + node.name, {outline(node)}
        elif isinstance(node, ast.ClassDef) and node.bases:
            yield node.name, {ast.unparse(base) for base in node.bases}
        elif isinstance(node, ast.ClassDef):
            yield from declared(node.body, f"{node.name}.")


def built(module, prefix=""):
    for name, value in vars(module).items():
        if name.startswith("_"):
            continue
        if isinstance(value, ModuleType):
            yield from built(value, f"{name}.")
        elif isinstance(value, type):
            yield name, {base.__name__ for base in value.__bases__}
        else:
            overloads = [ast.parse(f"{text}: ...").body[0] for text, *_ in value.__nb_signature__]
            yield prefix + name, set(map(outline, overloads))


def test_the_stub_has_every_kernel_with_its_arguments():
    expected = dict(declared(ast.parse(STUB.read_text()).body))
    if sys.platform != "linux":
        del expected["prefer_huge_pages"]
    assert dict(built(kernels)) == expected
