"""The syntax trees of the user's functions, and the objects that their names stand for. None of their code runs."""

import ast
import linecache
import warnings
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from lightning_ddp_guard.evaluation.scoring.values import UNKNOWN
from lightning_ddp_guard.syncing.code_scan import attribute_of, users_functions, users_methods

Definition = ast.FunctionDef | ast.Lambda


class Sources:
    """Parses each file once."""

    def __init__(self) -> None:
        self._files: dict[str, tuple[ast.Module, dict[tuple[str, int], Definition]]] = {}

    def definition(self, code: CodeType) -> Definition | None:
        """None if there is no source, as for code that was typed at a prompt."""
        return self._parsed(code.co_filename)[1].get((code.co_name, code.co_firstlineno))

    def statements(self, code: CodeType) -> list[ast.stmt]:
        """Those of a function or of a script's top level."""
        if code.co_name == "<module>":
            return self._parsed(code.co_filename)[0].body
        definition = self.definition(code)
        return body_of(definition) if definition else []

    def _parsed(self, file: str) -> tuple[ast.Module, dict[tuple[str, int], Definition]]:
        if file not in self._files:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python gave those on the file's syntax when it imported it
                tree = ast.parse("".join(linecache.getlines(file)))
            definitions: dict[tuple[str, int], Definition] = {}
            for node in ast.walk(tree):
                if isinstance(node, ast.FunctionDef):
                    definitions[node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])] = node
                elif isinstance(node, ast.Lambda):
                    definitions["<lambda>", node.lineno] = node
            self._files[file] = tree, definitions
        return self._files[file]


def body_of(definition: Definition) -> list[ast.stmt]:
    if isinstance(definition, ast.Lambda):
        return [ast.copy_location(ast.Return(definition.body), definition.body)]
    return definition.body


def is_a(known: Any, kind: Any) -> bool:
    """``isinstance`` that asks the object nothing: a lazy proxy would load itself to answer."""
    return issubclass(type(known), kind)


def attribute(owner: Any, name: str) -> Any:
    """The object, or ``UNKNOWN`` where only running code could tell."""
    found = UNKNOWN if owner is UNKNOWN else attribute_of(owner, name)
    return UNKNOWN if found is None or (hasattr(type(found), "__get__") and not is_a(owner, ModuleType)) else found


def method(owner: Any, name: str, after: CodeType | None = None) -> FunctionType | None:
    """The user's definition of a method or property. With ``after``, the one that ``super()`` finds in that code."""
    functions = [function for function, _ in users_methods(owner, name) if "__wrapped__" not in vars(function)]
    codes = [function.__code__ for function in functions]
    start = codes.index(after) + 1 if after in codes else 0
    return next(iter(functions[start:]), None)


def own_function(known: Any) -> FunctionType | None:
    """The function behind its decorators, if it is part of the user's project. Others are judged by their names."""
    if not is_a(known, FunctionType | MethodType):
        return None
    functions = users_functions(known)
    return functions[-1] if functions and "-packages" not in functions[-1].__code__.co_filename else None


def is_number(known: Any) -> bool:
    return is_a(known, int | float | np.number) or (is_a(known, Tensor) and known.numel() == 1)


def rows(known: Any) -> int | None:
    """The length of a tensor, an array or a list."""
    is_table = type(known) is list or (type(known) in (Tensor, np.ndarray) and known.ndim > 0)
    return len(known) if is_table else None
