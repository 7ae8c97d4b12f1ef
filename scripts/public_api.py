"""Fails if code or a command line that worked with the last release would no longer work.

The release's interface is kept in scripts/released, so the check needs no history.
"""

from __future__ import annotations

import argparse
import ast
import difflib
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "scripts" / "released"
COMMAND = "fewbits-quant.txt"
# Other special methods are torch's or pickle's business, and may come and go.
SPECIAL = {"__init__", "__new__", "__call__", "__enter__", "__exit__", "__iter__", "__len__"}
SPECIAL |= {"__getitem__", "__contains__"}


def _parameters(function: griffe.Function) -> str:
    kind = griffe.ParameterKind
    groups: dict[griffe.ParameterKind | None, list[str]] = {each: [] for each in kind}
    for parameter in function.parameters:
        optional = not parameter.required and "variadic" not in parameter.kind.value
        groups[parameter.kind].append(parameter.name + (f"={parameter.default}" * optional))
    star = [f"*{name}" for name in groups[kind.var_positional]]
    return ", ".join(
        [
            *groups[kind.positional_only],
            *(["/"] if groups[kind.positional_only] else []),
            *groups[kind.positional_or_keyword],
            *(star or (["*"] if groups[kind.keyword_only] else [])),
            *groups[kind.keyword_only],
            *(f"**{name}" for name in groups[kind.var_keyword]),
        ]
    )


def _assigned_together(class_: griffe.Class) -> set[str]:
    """griffe overlooks ``a, b = ...`` in a class, and ``self.a, self.b = ...`` in its methods."""
    (tree,) = ast.parse(class_.source).body
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple):
            owner = "" if node in tree.body else "self"
            targets = (ast.unparse(target).rpartition(".") for target in node.targets[0].elts)
            names |= {name for before, _, name in targets if before == owner}
    return set(filter(str.isidentifier, names))


def _class_body(class_: griffe.Class) -> Iterator[str]:
    members = class_.all_members
    if "NamedTuple" in map(str, class_.bases):
        fields = (m for m in members.values() if m.is_attribute and "property" not in m.labels)
        arguments = (field.name + (f"={field.value}" if field.value else "") for field in fields)
        yield f"def __new__(cls, {', '.join(arguments)}): ..."
    for name in sorted(members.keys() | _assigned_together(class_)):
        if name in SPECIAL or not name.startswith("_"):
            yield from _declaration(name, members[name]) if name in members else [f"{name}: ..."]


def _declaration(name: str, member: griffe.Object | griffe.Alias) -> Iterator[str]:
    if member.is_alias and not member.target_path.startswith("fewbits."):
        yield f"{name}: ..."
    elif member.is_function:
        yield f"def {name}({_parameters(member)}): ..."
    elif member.is_class:
        inner = [f"    {line}" for line in _class_body(member)]
        yield f"class {name}:"
        yield from inner or ["    ..."]
    else:
        yield f"{name}: ..."


def _public_modules(module: griffe.Module) -> Iterator[griffe.Module]:
    yield module
    for name, child in module.members.items():
        if not child.is_alias and child.is_module and not name.startswith("_"):
            yield from _public_modules(child)


def stubs(sources: list[Path]) -> dict[str, str]:
    """A stub for each public module: what it exports, wherever that is defined."""
    namespace = griffe.load("fewbits", search_paths=sources, allow_inspection=False)
    files = {}
    for module in list(_public_modules(namespace))[1:]:
        if module.exports is None:
            sys.exit(f"{module.path} has no __all__. Give it one, or a name that starts with _.")
        names = sorted(map(str, module.exports))
        lines = [line for name in names for line in _declaration(name, module[name])]
        files[f"{module.path}.pyi"] = "\n".join(lines) + "\n"
    return files


def promises(parser: argparse.ArgumentParser) -> Iterator[str]:
    """What a command line may rely on. A compatible change only adds lines."""
    needed = [action for action in parser._actions if action.required]
    words = [a.option_strings[-1] if a.option_strings else "a value" for a in needed]
    yield f"{parser.prog} needs {' and '.join(words) or 'nothing'}"
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from promises(command)
        for flag in (f"{parser.prog} {option}" for option in action.option_strings):
            yield flag if action.nargs == 0 else f"{flag} VALUE"
            yield from (f"{flag} {choice}" for choice in action.choices or ())
            if isinstance(action, argparse._AppendAction):
                yield f"{flag} can be repeated"
            if action.default not in (None, [], argparse.SUPPRESS) and action.nargs != 0:
                yield f"{flag} defaults to {action.default}"


def breakages(released: Mapping[str, str], current: Mapping[str, str]) -> Iterator[str]:
    for name, old in released.items():
        new = current.get(name, "")
        if name == COMMAND:
            kept = set(new.splitlines())
            yield from (f"No longer true: {line}" for line in old.splitlines() if line not in kept)
            continue
        modules = (griffe.visit(Path(name).stem, Path(name), code) for code in (old, new))
        for breakage in griffe.find_breaking_changes(*modules):
            parameter = breakage.old_value or breakage.new_value
            detail = f"({parameter.name})" if isinstance(parameter, griffe.Parameter) else ""
            yield f"{breakage.kind.value}: {breakage.obj.path}{detail}"


def extended(old: str, new: str) -> str:
    """With every old line. A longer signature follows the old one, and is the one checked."""
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    changes = difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    runs = (before[a:b] + (after[c:d] if tag != "equal" else []) for tag, a, b, c, d in changes)
    return "".join(line for run in runs for line in run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true", help="add what is new, if nothing broke")
    record = parser.parse_args().record

    from fewbits.fp_quant._cli.arguments import build_parser

    current = stubs([ROOT / "kernels" / "src", *ROOT.glob("packages/*/src")])
    current[COMMAND] = "".join(f"{line}\n" for line in promises(build_parser()))
    released = {path.name: path.read_text("utf-8") for path in RELEASED.iterdir()}
    if found := list(breakages(released, current)):
        sys.exit("\n".join(["These changes break the released interface:", *found]))
    if record:
        for name, text in current.items():
            (RELEASED / name).write_text(extended(released.get(name, ""), text), "utf-8")
    print(f"All of the released interface is still here, in {len(released)} files.")


if __name__ == "__main__":
    main()
