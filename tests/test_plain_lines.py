"""A choice is written with `if`: a condition is no factor, index or term, and no statement."""

import ast

import pytest
from conftest import REPOSITORY

PACKAGE = REPOSITORY / "reprodb"
PREDICATES = {"bool", "any", "all", "isinstance", "issubclass", "hasattr", "callable"}
METHODS = {"startswith", "endswith", "isdigit", "isdisjoint", "exists", "is_file", "is_dir"}
ARITHMETIC = ast.Add, ast.Sub, ast.Mult
FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef


def declared_truths(trees):
    """The fields and functions that are annotated as `bool`, and nowhere as something else."""
    truths, others = set(), set()
    for tree in trees:
        for node in ast.walk(tree):
            if isinstance(node, ast.AnnAssign):
                name, annotation = ast.unparse(node.target).rpartition(".")[2], node.annotation
            elif isinstance(node, FUNCTIONS):
                name, annotation = node.name, node.returns
            else:
                continue
            if is_bool(annotation):
                truths.add(name)
            else:
                others.add(name)
    return truths - others


def is_bool(annotation):
    return isinstance(annotation, ast.Name) and annotation.id == "bool"


def is_condition(node, variables, declared):
    match node:
        case ast.Compare() | ast.UnaryOp(op=ast.Not()) | ast.Constant(value=bool()):
            return True
        case ast.BoolOp(values=values):
            return all(is_condition(value, variables, declared) for value in values)
        case ast.NamedExpr(value=inner):
            return is_condition(inner, variables, declared)
        case ast.Call(func=ast.Name(id="int"), args=[inner]):
            return is_condition(inner, variables, declared)
        case ast.Call(func=ast.Name(id=name)):
            return name in PREDICATES or name in declared
        case ast.Call(func=ast.Attribute(attr=name)):
            return name in METHODS or name in declared
        case ast.Attribute(attr=name):
            return name in declared
        case ast.Name(id=name):
            return name in variables
    return False


def truths_of(function, variables, declared):
    """The variables that hold a condition: from outside, as arguments, or by assignment."""
    found = set(variables)
    for node in ast.walk(function):
        if isinstance(node, ast.arg) and is_bool(node.annotation):
            found.add(node.arg)
        elif isinstance(node, ast.Assign) and is_condition(node.value, found, declared):
            found.update(target.id for target in node.targets if isinstance(target, ast.Name))
    return found


def is_sequence(node):
    if isinstance(node, ast.Constant):
        return isinstance(node.value, str | bytes)
    return isinstance(node, ast.List | ast.Tuple | ast.JoinedStr)


def is_json_field(node):
    """Such as `row["replaced"]`, whose type no annotation gives."""
    return isinstance(node, ast.Subscript) and is_sequence(node.slice)


def uses_arrays(tree):
    """There, a comparison between brackets is taken for a mask."""
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import))
    return any(alias.name in ("numpy", "torch") for node in imports for alias in node.names)


def is_clever(node, variables, declared, masks):
    def condition(part):
        return is_condition(part, variables, declared)

    def chooses(part):
        return isinstance(part, ast.IfExp) or condition(part)

    match node:
        case ast.BinOp(left, ast.Mult(), right) if is_sequence(left) and is_json_field(right):
            return True
        case ast.BinOp(left, op, right) | ast.AugAssign(left, op, right):
            return isinstance(op, ARITHMETIC) and (condition(left) or condition(right))
        case ast.UnaryOp(ast.USub(), operand):
            return condition(operand)
        case ast.Subscript(slice=ast.Slice(lower, upper, stride)):
            return any(map(chooses, (lower, upper, stride)))
        case ast.Subscript(value, ast.Compare() | ast.Name()) if masks and not is_sequence(value):
            return False
        case ast.Subscript(slice=index):
            return chooses(index)
        case ast.Expr(value=ast.IfExp() | ast.BoolOp()):
            return True
    return False


def clever_parts(tree, declared):
    masks = uses_arrays(tree)

    def search(node, variables):
        if isinstance(node, FUNCTIONS):
            variables = truths_of(node, variables, declared)
        if is_clever(node, variables, declared, masks):
            yield node
        for child in ast.iter_child_nodes(node):
            yield from search(child, variables)

    return list(search(tree, set()))


def found_in(source):
    tree = ast.parse(source)
    return clever_parts(tree, declared_truths([tree]))


def test_every_line_of_the_package_is_plain():
    trees = {path: ast.parse(path.read_bytes()) for path in sorted(PACKAGE.rglob("*.py"))}
    declared = declared_truths(trees.values())
    found = [
        f"{path.relative_to(REPOSITORY)}:{node.lineno}: {ast.unparse(node)}"
        for path, tree in trees.items()
        for node in clever_parts(tree, declared)
    ]
    assert not found, "Write these out with `if`:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "'s' * (count != 1)",
        "bool(problem) * [problem]",
        "', replaced' * row['replaced']",
        "races += tip != before",
        "first + int(a is None)",
        "-any(moved)",
        "ways[: 1 if one_way else 2]",
        "('no', 'yes')[a == b]",
        "import numpy\n('no', 'yes')[a == b]",
        "words[not quiet]",
        "say(a) if loud else None",
        "loud and say(a)",
        "def f(verbose: bool): return text * verbose",
        "def f():\n  lost = a > b\n  return pairs * lost",
        "class Made:\n  dirty: bool\n'+edits' * made.dirty",
    ],
)
def test_a_clever_line_is_found(source):
    assert found_in(source)


@pytest.mark.parametrize(
    "source",
    [
        "count = sum(x == y for x, y in pairs)",
        "indent = ' ' * len(first)",
        "def f(width: int): return '-' * width",
        "shown = moved[:2] if brief else moved",
        "name = given or 'unknown'",
        "total = size * (count or 1)",
        "import numpy\ntable[exponent == 31] = 0",
        "def f():\n  n = a > b\ndef g(n): return '-' * n",
    ],
)
def test_a_plain_line_is_left_alone(source):
    assert not found_in(source)
