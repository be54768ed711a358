"""Finds the chains of fusable statements in a `forward`, and writes it anew with a site in the place of each.

A statement is first taken apart into one for each operator. The members of a chain then move down to its last one,
past whatever lies between and does not touch them, such as the second projection of a gated layer.
"""

import ast
import copy
import itertools
import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType

from workbench.optimizing.operators import ORDER, Nature
from workbench.optimizing.survey import Expression, Span

_OPERATORS = (ast.Call, ast.BinOp, ast.UnaryOp, ast.Subscript)
_CONDITIONS = (ast.Name, ast.Attribute, ast.Constant, ast.Compare, ast.BoolOp, ast.cmpop, ast.boolop, ast.Load)
_HOLDERS = (ast.Tuple, ast.List, ast.Attribute, ast.keyword, ast.Starred)


@dataclass(eq=False)
class _Statement:
    node: ast.stmt
    origin: ast.stmt
    nature: Nature
    is_a_module: bool = False

    def names(self, context: type) -> set[str]:
        return _names([self.node], context)


@dataclass(eq=False)
class Chain:
    statements: list[ast.stmt]
    inputs: list[str]
    outputs: list[str]
    attributes: list[str]
    """The attributes of the module that the statements name."""
    line: int

    @property
    def function(self) -> str:
        """The source of a function of the inputs that returns the outputs."""
        body = "".join(f"    {ast.unparse(each)}\n" for each in self.statements)
        return f"def chain({', '.join(self.inputs)}):\n{body}    return ({', '.join(self.outputs)},)\n"


@dataclass
class Forward:
    code: CodeType
    expressions: dict[Span, Expression]
    chains: list[Chain] = field(default_factory=list)

    def source(self, used: set[int] | None = None) -> str:
        """Returns the text of `patch`, which makes the new forward. `used` keeps only the chains with these numbers."""
        function = self._definition()
        self.chains, self._used, self._count = [], used, itertools.count(1)
        self._function, self._original = function, copy.deepcopy(function)
        body = function.body[bool(ast.get_docstring(function)) :]
        function.body, function.decorator_list, function.returns = self._block(body, is_last=True), [], None
        for argument in ast.walk(function.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        function.args.defaults = [ast.Constant(...) for _ in function.args.defaults]
        function.args.kw_defaults = [each and ast.Constant(...) for each in function.args.kw_defaults]
        text = ast.unparse(ast.fix_missing_locations(function)).replace("\n", "\n    ")
        return (
            f"def patch({', '.join(['_sites', *self.code.co_freevars])}):\n    {text}\n\n    return {function.name}\n"
        )

    def _definition(self) -> ast.FunctionDef:
        """Raises LookupError for a forward that cannot be written anew."""
        for node in ast.walk(ast.parse("".join(linecache.getlines(self.code.co_filename)))):
            if isinstance(node, ast.FunctionDef) and self.code.co_firstlineno == min(
                [node.lineno, *(each.lineno for each in node.decorator_list)]
            ):
                inner = list(ast.walk(node))
                if any(
                    isinstance(each, ast.Attribute) and each.attr.startswith("__") and not each.attr.endswith("__")
                    for each in inner
                ):
                    raise LookupError("it uses a private name of its class")
                if not node.args.args or any(
                    isinstance(each, ast.Yield | ast.YieldFrom | ast.Nonlocal) for each in inner
                ):
                    raise LookupError("it is no plain method")
                return node
        raise LookupError("its source cannot be read")

    def _own(self, node: ast.AST) -> Expression | None:
        if not isinstance(node, ast.expr | ast.stmt):
            return None
        span = node.lineno, node.end_lineno, node.col_offset, node.end_col_offset
        if span not in self.expressions and isinstance(node, ast.Call) and node.lineno != node.func.end_lineno:
            # For a method on a later line than its object, Python gives the place of the method's name.
            return next(
                (
                    each
                    for at, each in self.expressions.items()
                    if (at[0], at[1], at[3]) == (node.func.end_lineno, span[1], span[3])
                ),
                None,
            )
        return self.expressions.get(span)  # type: ignore[arg-type]

    def _nature(self, node: ast.AST) -> Nature:
        return max(("nothing", *(each.nature for each in map(self._own, ast.walk(node)) if each)), key=ORDER.index)

    def _apart(self, statement: ast.stmt) -> list[_Statement]:
        """Returns one statement for each operator of an assignment or a return, in the order in which they run."""
        targets = statement.targets if isinstance(statement, ast.Assign) else []
        is_plain = all(
            isinstance(each, ast.Name | ast.Tuple | ast.Store) for target in targets for each in ast.walk(target)
        )
        if not (isinstance(statement, ast.Assign | ast.Return) and statement.value and is_plain):
            return [_Statement(statement, statement, "writes")]
        parts: list[_Statement] = []

        def add(node: ast.stmt, value: ast.AST, nature: Nature) -> None:
            own = self._own(value)
            parts.append(_Statement(node, statement, nature, bool(own and own.is_a_module)))

        def inside(node: ast.AST) -> Nature:
            """Lifts the operators among a node's operands, and returns the nature of what is left."""
            if not isinstance(node, _OPERATORS + _HOLDERS):
                return (
                    max(self._nature(node), "opaque", key=ORDER.index) if self._nature(node) != "nothing" else "nothing"
                )
            for name, child in ast.iter_fields(node):
                setattr(node, name, [lifted(each) for each in child] if isinstance(child, list) else lifted(child))
            return own.nature if (own := self._own(node)) else "nothing"

        def lifted(node: object) -> object:
            if (
                not isinstance(node, ast.AST)
                or self._nature(node) == "nothing"
                or (nature := inside(node)) == "nothing"
            ):
                return node
            name = f"_{next(self._count)}"
            add(ast.Assign([ast.Name(name, ast.Store())], node, lineno=statement.lineno), node, nature)  # type: ignore[arg-type]
            return ast.copy_location(
                ast.Name(name, ast.Load()), ast.Pass(lineno=0, col_offset=0, end_lineno=0, end_col_offset=0)
            )

        last = copy.deepcopy(statement)
        assert last.value is not None
        if isinstance(last, ast.Return):
            last.value = lifted(last.value)  # type: ignore[assignment]
            return [*parts, _Statement(last, statement, "writes")]
        add(last, last.value, inside(last.value))
        return parts

    def _around_unused_branches(self, block: list[ast.stmt]) -> list[ast.stmt]:
        """Copies the statements around an `if` that was never entered into both its arms, so that they can fuse."""

        def is_light(node: ast.stmt) -> bool:
            return isinstance(node, ast.Assign) and self._nature(node) in ("nothing", "fusable")

        for at, node in enumerate(block[1:], 1):
            before, after = block[at - 1], list(itertools.takewhile(is_light, block[at + 1 :]))
            if (
                isinstance(node, ast.If)
                and not (node.orelse or any(map(self._own, ast.walk(node))))
                and all(isinstance(each, _CONDITIONS) for each in ast.walk(node.test))
                and isinstance(before, ast.Assign)
                and getattr(self._own(before.value), "nature", "") == "fusable"
                and (is_light(before) or not any(isinstance(each, ast.Attribute) for each in ast.walk(node.test)))
                and any(self._nature(each) == "fusable" for each in after)
                and all(isinstance(each, ast.Name) for each in before.targets)
                and not _names([before], ast.Store) & _names([node.test], ast.Load)
            ):
                node.body, node.orelse = [copy.deepcopy(before), *node.body, *copy.deepcopy(after)], [before, *after]
                return [*block[: at - 1], node, *self._around_unused_branches(block[at + 1 + len(after) :])]
        return block

    def _block(self, block: list[ast.stmt], *, is_last: bool) -> list[ast.stmt]:
        parts = [part for statement in self._around_unused_branches(block) for part in self._apart(statement)]
        chains: dict[_Statement, list[ast.stmt]] = {}
        taken: set[_Statement] = set()
        for members in _chains(parts, set(self.code.co_varnames[1:]) | set(self.code.co_cellvars)):
            after = [each.node for each in parts[parts.index(members[-1]) + 1 :]]
            chain = self._chain(members, after, is_last=is_last)
            while chain and members[0].nature == "part" and _is_an_output(members, chain):
                members = members[1:]  # A view that is needed later, such as the values beside queries and keys.
                chain = self._chain(members, after, is_last=is_last)
            if chain:
                if self._used is None or len(self.chains) in self._used:
                    chains[members[-1]] = _site(chain, len(self.chains))
                    taken.update(members)
                self.chains.append(chain)
        written: list[ast.stmt] = []
        for origin, own in itertools.groupby(parts, lambda each: each.origin):
            if taken.intersection(group := list(own)):
                written += [node for each in group for node in chains.get(each, [] if each in taken else [each.node])]
                continue
            for name in ("body", "orelse") if isinstance(origin, ast.If | ast.For | ast.While) else ():
                setattr(origin, name, self._block(getattr(origin, name), is_last=False))
            written.append(origin)
        return written

    def _chain(self, members: list[_Statement], after: list[ast.stmt], *, is_last: bool) -> Chain | None:
        working = [each for each in members if each.nature == "fusable"]
        if not working or (len(working) == 1 and working[0].is_a_module):
            return None
        nodes, known = [each.node for each in members], set[str]()
        local, inputs = {*self.code.co_varnames, *self.code.co_cellvars, *self.code.co_freevars}, []
        for node in nodes:
            loads = (
                each.id for each in _in_order(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)
            )
            inputs += [name for name in loads if name not in known and (name in local or name[1:].isdigit())]
            known |= _names([node], ast.Store)
        anywhere = _names([self._original], ast.Load)

        def is_live(name: str) -> bool:
            for node in after:
                if (
                    name in _names([node], ast.Load)
                    or name in self.code.co_cellvars
                    or (isinstance(node, ast.AugAssign) and name in _names([node], ast.Store))
                ):
                    return True
                if isinstance(node, ast.Assign) and name in _names([node], ast.Store):
                    return False
            return not is_last and name in anywhere

        assigned = dict.fromkeys(
            each.id
            for node in nodes
            for each in _in_order(node)
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
        )
        owner = self._function.args.args[0].arg
        chains = {ast.unparse(each) for node in nodes for each in ast.walk(node) if isinstance(each, ast.Attribute)}
        paths = {
            each.partition(".")[2]
            for each in chains
            if each.startswith(f"{owner}.") and each.replace(".", "").isidentifier()
        }
        mentions = sum(isinstance(each, ast.Name) and each.id == owner for node in nodes for each in ast.walk(node))
        dotted = (each.value for node in nodes for each in ast.walk(node) if isinstance(each, ast.Attribute))
        if mentions > sum(isinstance(each, ast.Name) and each.id == owner for each in dotted):
            paths.add("__call__")  # A function that is given the module may read any of its settings.
        attributes = sorted(path for path in paths if not any(other.startswith(f"{path}.") for other in paths))
        outputs = [name for name in assigned if is_live(name)]
        return (
            Chain(nodes, list(dict.fromkeys(inputs)), outputs, attributes, members[-1].origin.lineno)
            if outputs
            else None
        )


def _chains(parts: list[_Statement], local: set[str]) -> Iterator[list[_Statement]]:
    """Yields the groups of statements that feed one another or share inputs, if nothing between disturbs them."""
    growing: list[list[_Statement]] = []

    def names(group: list[_Statement], context: type) -> set[str]:
        return set().union(*(each.names(context) for each in group))

    def trimmed(group: list[_Statement]) -> list[_Statement]:
        return group[: 1 + max((at for at, each in enumerate(group) if each.nature == "fusable"), default=0)]

    for part in parts:
        loads, stores = part.names(ast.Load), part.names(ast.Store)
        fed = [group for group in growing if loads & names(group, ast.Store)]
        if part.nature == "fusable" and not part.is_a_module:  # The keys are turned by the same table as the queries.
            fed += [each for each in growing if each not in fed and len(loads & local & names(each, ast.Load)) > 1]
        is_alias = isinstance(part.node, ast.Assign) and isinstance(part.node.value, ast.Name) and fed
        joins = part.nature in ("fusable", "part") or is_alias
        for group in list(growing):
            is_disturbed = part.nature == "writes" or stores & (names(group, ast.Load) | names(group, ast.Store))
            if group in fed or is_disturbed:
                growing.remove(group)
                if not (joins and group in fed):
                    yield trimmed(group)
        if joins:
            growing.append(sorted([part, *(each for group in fed for each in group)], key=parts.index))
    yield from map(trimmed, growing)


def _is_an_output(members: list[_Statement], chain: Chain) -> bool:
    """Whether something that the first member assigns leaves the chain as it is."""
    return bool(
        members[0].names(ast.Store) & set(chain.outputs) - _names([each.node for each in members[1:]], ast.Store)
    )


def _site(chain: Chain, number: int) -> list[ast.stmt]:
    call = f"_fused = _sites[{number}]({', '.join(chain.inputs)})"
    written = ast.parse(f"{call}\nif _fused is None:\n    pass\nelse:\n    {', '.join(chain.outputs)}, = _fused").body
    written[1].body = chain.statements  # type: ignore[attr-defined]
    return written


def _in_order(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _in_order(child)


def _names(nodes: Sequence[ast.AST], context: type) -> set[str]:
    return {
        each.id
        for node in nodes
        for each in ast.walk(node)
        if isinstance(each, ast.Name) and isinstance(each.ctx, context)
    }
