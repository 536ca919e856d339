"""Checks a snippet's imports, names, arguments and settings without running it."""

import ast
import builtins
import importlib.util
import inspect
import pkgutil

from jaxrl.appo_config import AppoConfig
from jaxrl.config import Config
from jaxrl.errors import UserError
from jaxrl.flags import load_config


def faults(code):
    """Says what is wrong. Of a module that is not installed, such as the reader's own, it can say nothing."""
    nodes = list(ast.walk(ast.parse(code)))
    imports = dict(_imports(nodes))
    known = {*imports, *_assigned(nodes), *dir(builtins), "__file__"}
    found = {f"{node.id} is not defined" for node in nodes if isinstance(node, ast.Name) and node.id not in known}
    installed = {name: path for name, path in imports.items() if importlib.util.find_spec(path.partition(".")[0])}
    found |= {f"{path} does not exist" for path in installed.values() if _resolve(path) is None}
    for node in nodes:
        root, *rest = _dotted(node.func if isinstance(node, ast.Call) else node)
        if root in installed:
            path = ".".join([installed[root], *rest])
            if (thing := _resolve(path)) is None:
                found.add(f"{path} does not exist")
            elif isinstance(node, ast.Call) and (fault := _call_fault(thing, node)):
                found.add(f"{path}: {fault}")
        elif root == "config" and not any(_has(kind(), rest) for kind in (Config, AppoConfig)):
            found.add(f"there is no setting {'.'.join(rest)}")
    return sorted(found)


def _imports(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from ((each.asname or each.name, f"{node.module}.{each.name}") for each in node.names)
        elif isinstance(node, ast.Import):
            for each in node.names:
                top = each.name.partition(".")[0]
                yield each.asname or each.name, each.name
                if not each.asname:
                    yield top, top


def _assigned(nodes):
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=name):
                yield name
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                yield name


def _dotted(node):
    if isinstance(node, ast.Attribute):
        return [*_dotted(node.value), node.attr]
    return [node.id if isinstance(node, ast.Name) else ""]


def _resolve(path):
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return None


def _has(thing, attributes):
    return not attributes or (hasattr(thing, attributes[0]) and _has(getattr(thing, attributes[0]), attributes[1:]))


def _call_fault(function, call):
    if any(isinstance(each, ast.Starred) for each in call.args) or not all(each.arg for each in call.keywords):
        return ""
    try:
        inspect.signature(function).bind(*call.args, **{each.arg: None for each in call.keywords})
        if function is load_config:
            load_config(*map(ast.literal_eval, call.args))
    except (TypeError, UserError) as error:
        return str(error)
    except ValueError:  # It has no signature, or its arguments are not literals.
        pass
    return ""
