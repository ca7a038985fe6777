"""Moves statements into a loop, or into the expressions that read them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from xform.errors import XformError
from xform.ir.expand import form_of
from xform.ir.expr import Expr, Read, Reduce
from xform.ir.nest import LaunchMarks
from xform.ir.program import Place, Program, Statement
from xform.resolve import launch_of
from xform.resolve.cross_block_reduction import takes_atomics
from xform.steps.balancing import balanced
from xform.steps.declaration import Request, Setting, Step
from xform.steps.inlining import check_size, in_range, value_at
from xform.steps.names import describe
from xform.steps.nested_sums import as_one_sum
from xform.steps.primitives.convert_to_online import made_online, takes_two_passes
from xform.steps.values import FLAG, LOOP, word


def apply(request: Request) -> Program:
    if "at" in request.options:
        return _Fusion(request).program()
    for key in request.options:
        request.refuse(f"{key}= needs at=LOOP", key)
    program = request.program
    for name in sorted(request.operands, key=program.source.order.__getitem__):
        program = _inlined(request, program, program.statements[name])
    return program.without_dead(f"{describe(request.call)} inlined it")


def _inlined(request: Request, program: Program, statement: Statement) -> Program:
    name = statement.name
    if (merged := as_one_sum(program, statement)) is not None:
        return program.with_statements(merged)
    if (reduction := next((node for node in statement.value.walk() if isinstance(node, Reduce)), None)) is not None:
        request.refuse(
            f"{name} holds a {reduction.name}, and only elementwise and shape statements are inlined; "
            f"to compute it inside a loop of a statement that reads it, write 'fuse {name} at=LOOP'",
            name,
        )
    if not program.users[name]:
        request.refuse(f"no statement reads {name}, so there is nothing to inline it into", name)
    if stage := next((stage for stage in program.stages if stage.tensor == name), None):
        request.refuse(f"{name} is staged at {stage.loop}; inline it first, then stage what it reads", name)
    if (statement.loops or statement.layout) and name not in program.kernel.results:
        lost = statement.loops[0].name if statement.loops else "its new axes"
        request.refuse(f"inlining {name} would discard {lost}; leave out one of the two steps", name)

    def guarded(node: Expr) -> Expr:
        # Once inlined, a subscript may no longer look like data, yet it can still leave its tensor.
        gathers = isinstance(node, Read) and any(read.tensor == name for read in node.subscript_reads())
        return (
            in_range(program, node, node)
            if gathers and isinstance(node, Read) and node.tensor in program.statements
            else node
        )

    def spelled_out(node: Expr) -> Expr:
        return value_at(program, statement, node) if isinstance(node, Read) and node.tensor == name else node

    changed = []
    for user in program.users[name]:
        before = user.value.rewrite(guarded)
        value = before.rewrite(spelled_out)
        check_size(user.name, value)
        changed.append(replace(user, value=value, padded=user.padded or statement.padded or before != user.value))
    return program.with_statements(*changed, replace(statement, places=statement.places if statement.follows else ()))


class _Fusion:
    def __init__(self, request: Request) -> None:
        self.request, self.before = request, request.program
        self.loop: str = request.options["at"]
        self.owner = self.before.owners[self.loop]
        self.host = self.before.root(self.owner)
        self.members = {self.host.name} | {s.name for s in self.before.within(self.host.loops) if s.follows}
        # Every loop on blocks stands for the launch's body.
        blocks = self.before.loop(self.loop).blocks
        loops = self.owner.loops[0 if blocks else self.owner.loops.index(self.before.loop(self.loop)) :]
        self.inside = {self.owner.name} | {statement.name for statement in self.before.within(loops)}
        self.changed: dict[str, Statement] = {}

    def program(self) -> Program:
        request, named = self.request, set(self.request.operands)
        if self.owner.name in named:
            request.refuse(f"{self.loop} is a loop of {self.owner.name} itself", self.owner.name)
        below = self.descendants(self.members) - self.ancestors({self.owner.name})
        consumers = (named & below) | set(filter(self.runs_beside_its_reader, named))
        others = named - consumers - self.ancestors(self.inside | consumers)
        consumers |= others - self.ancestors(others)
        consumers |= named & self.descendants(consumers)
        between = self.descendants(self.members | consumers) & self.ancestors(consumers)
        for name in self.in_order((between - self.members) | consumers):
            self.place(name, consumer=True)
        self.inside |= self.changed.keys()
        for name in reversed(self.in_order(named - self.changed.keys())):
            if not any(user.name in self.inside for user in self.before.users[name]):
                for link in self.descendants({name}) & self.ancestors(self.inside) - self.inside - self.members:
                    if not self.stands_outside(link):
                        self.place(link, consumer=False)
            self.place(name, consumer=False)
        program = self.with_reductions(consumers)
        if implied := self.in_order(self.changed.keys() - named):
            request.notes.append(
                f"{', '.join(implied)} lay between, and {'is' if len(implied) == 1 else 'are'} fused at {self.loop} too"
            )
        return program

    def runs_beside_its_reader(self, name: str) -> bool:
        """Whether it is a reduction that the loop's owner needs only after the loop, and that can share that loop."""
        statement, form = self.before.statements[name], form_of(self.owner)
        if self.before.loop(self.loop).axis not in form.summed or self.before.loop(self.loop).blocks:
            return False
        readers = {user.name for user in self.before.users[name]} & (self.inside | self.ancestors(self.inside))
        if readers != {self.owner.name} or form.reads_while_running(name) or self.owner.name not in self.members:
            return False
        if statement.places or statement.loops or not form_of(statement).states:
            return False
        try:
            launch_of(self.before.with_statements(replace(statement, places=(Place(self.loop, True),))), self.host)
        except XformError:
            return False
        return True

    def place(self, name: str, consumer: bool) -> None:
        statement, is_named = self.before.statements[name], name in self.request.operands
        refuse = partial(self.request.refuse, about=name)
        who = name if is_named else f"{name}, which lies between,"
        places = tuple(
            place for place in statement.places if not (place.implied and (consumer or place.loop == self.loop))
        )
        if blocks := [loop.name for loop in statement.loops if loop.blocks]:
            refuse(
                f"{who} is spread over blocks by {blocks[0]}, so it has a launch of its own; tile it without on=blocks"
            )
        if places and (consumer or places[0].consumer or any(place.loop == self.loop for place in places)):
            refuse(f"{who} is already fused at {places[0].loop}")
        if name == self.host.name or self.owner in self.before.within(statement.loops):
            refuse(f"{self.loop} stands inside the loops of {name}")
        if consumer and self.owner.name not in self.members:
            refuse(
                f"{self.owner.name} is computed only where its readers need it, so nothing but its own producers can "
                f"be fused at {self.loop}; fuse {name} at a loop of {self.host.name}"
            )
        if follower := next(
            (guest for guest in self.before.within(statement.loops) if guest.follows and not consumer), None
        ):
            refuse(
                f"{who} cannot be computed piecemeal for a reader, because {follower.name} follows its loop "
                f"{follower.follows}"
            )
        if statement.launch != LaunchMarks() and not places:
            self.request.notes.append(f"{name} now runs in the launch of {self.host.name}, and under its settings")
        self.changed[name] = replace(statement, places=(*places, Place(self.loop, consumer, not is_named)))
        self.inside.add(name)

    def stands_outside(self, name: str) -> bool:
        """Whether a step has put it in this launch, around the loop."""
        loops = {loop.name for loop in self.owner.loops}
        return any(place.loop in loops and not place.implied for place in self.before.statements[name].places)

    def with_reductions(self, consumers: set[str]) -> Program:
        request, how = self.request, self.request.options.get("reduce")
        reductions = [name for name in self.in_order(consumers) if form_of(self.changed[name]).states]
        for key in request.options.keys() - {"at"}:
            if not reductions:
                request.refuse(f"{key}= is for a reduction that is fused as a consumer, and this step fuses none", key)
        for name in reductions:
            self.changed[name] = replace(self.changed[name], reduce=how)
        program = self.before.with_statements(*self.changed.values())
        fused = [self.changed[name] for name in request.operands]
        readers = {statement.name for statement in fused if statement.follows} | {self.owner.name}
        readers |= {name for name in self.inside if self.before.statements[name].places}
        if not reductions and all(s.follows or any(u.name in readers for u in program.users[s.name]) for s in fused):
            return program
        try:
            built = launch_of(program, self.host)
        except XformError:
            self.suggest_online(program, consumers)
            raise
        for name in request.operands:
            if name not in built.computed:
                request.refuse(f"nothing inside {self.loop} reads {name}, so fusing it there would do nothing", name)
        for name in reductions:
            if how and name not in built.cross_block:
                request.notes.append(
                    f"each block holds all the terms of its part of {name}, so reduce={how} has no work yet"
                )
            elif name in built.cross_block and not how and not takes_atomics(built.forms[name]):
                request.notes.append(f"atomics cannot merge the running state of {name}, so a second launch does")
        if request.options.get("balance", True):
            return balanced(program, self.host, [built.forms[name] for name in reductions], request.notes)
        return program

    def suggest_online(self, program: Program, consumers: set[str]) -> None:
        """Refuse with that advice, if taking one pass instead of two would make the fusion legal."""
        names = [name for name in self.in_order(consumers) if takes_two_passes(program, program.statements[name])]
        if not names:
            return
        try:
            online = program.with_statements(*(made_online(program, program.statements[name]) for name in names))
            launch_of(online, self.host)
        except XformError:
            return
        self.request.refuse(
            f"{' and '.join(names)} would need two passes over the tiles of {self.loop}; "
            f"use 'convert-to-online {' '.join(names)}' first"
        )

    def in_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=self.before.source.order.__getitem__)

    def ancestors(self, names: set[str]) -> set[str]:
        statements = self.before.statements
        return _reached(names, lambda name: (read for read in statements[name].inputs if read in statements))

    def descendants(self, names: set[str]) -> set[str]:
        return _reached(names, lambda name: (user.name for user in self.before.users[name]))


def _reached(names: set[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    found: set[str] = set()
    while names := {neighbour for name in names for neighbour in neighbours(name)} - found:
        found |= names
    return found


STEP = Step(
    "fuse",
    "With `at=`, computes a producer inside the loop on just the region needed there, or a consumer once its input "
    "tile is final, or a statement that reads what the loop reads. A producer with other users is recomputed for "
    "them. With no `at=`, inlines elementwise and shape statements into their users, and a sum into a sum "
    "of it.",
    apply,
    "statement",
    several=True,
    settings=(
        Setting("at", LOOP, "The loop. Statements that lie between it and those named are fused too."),
        Setting(
            "reduce",
            word("block", "atomic", "partials"),
            "For a reduction across blocks: one atomic a block and output (the default), one an element, "
            "or a second launch, which is bitwise repeatable.",
        ),
        Setting(
            "balance",
            FLAG,
            "Where a reshape spreads a reduction unevenly over blocks, "
            "the axis is permuted to give them equal shares; `false` keeps its order.",
        ),
    ),
)
