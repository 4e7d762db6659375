"""Unpicklers: a restricted one that does only what permits allow, and an ordinary one that maps torch's names."""

from __future__ import annotations

import _compat_pickle
import pickle
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flowcompat.serialization import names
from flowcompat.serialization.allowlist import Permit
from flowcompat.serialization.errors import Malformed, Unsupported
from flowcompat.serialization.numpy_values import Draft
from flowcompat.serialization.rebuild import set_attributes

# Hashing a tuple recurses in C with no check, and visits a shared member once for each path to it.
MAX_NESTING = 100
MAX_TUPLE_ITEMS = 50_000_000

Resolver = Callable[[str, str], Permit | None]
PersistentLoad = Callable[[Any], Any]


class Refused(Malformed):
    """The pickle names something without a permit, or uses it beyond its permit. The argument is the name."""


@dataclass(eq=False, repr=False)
class Opaque:
    """Stands for a class that was not imported, or an object of one, and keeps what the file gave it."""

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)
    items: list[Any] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{self.name}>"


def _made_or_opaque(name: str, parts: tuple[Any, ...], make: Callable[[], Any]) -> Any:
    """Make a value. One that cannot be made because a part is only a stand-in becomes a stand-in too."""
    try:
        return make()
    except Malformed:
        if any(isinstance(part, Opaque) for part in parts):
            return Opaque(name, parts)
        raise


class RestrictedUnpickler(pickle._Unpickler):
    """Python's own unpickler, with every instruction that calls or changes an object put under a permit."""

    stack: list[Any]
    memo: dict[int, Any]
    pop_mark: Callable[[], list[Any]]
    read: Callable[[int], bytes]
    dispatch = dict(pickle._Unpickler.dispatch)

    def __init__(self, file: Any, resolve: Resolver, persistent_load: PersistentLoad, **options: Any) -> None:
        super().__init__(file, **options)
        self._resolve, self._persistent_load = resolve, persistent_load
        # Each table is keyed by id, and holds the object so that the id is not reused.
        self._permits: dict[int, tuple[Permit, str]] = {}
        self._made: dict[int, tuple[Any, Permit]] = {}
        self._nested: dict[int, tuple[Any, int, int]] = {}

    def persistent_load(self, pid: Any) -> Any:
        return self._persistent_load(pid)

    def find_class(self, module: str, name: str) -> Any:
        module, name = _compat_pickle.NAME_MAPPING.get((module, name), (module, name))
        module = _compat_pickle.IMPORT_MAPPING.get(module, module)
        permit = self._resolve(module, name)
        if permit is None:
            raise Refused(f"{module}.{name}")
        self._permits[id(permit.value)] = (permit, f"{module}.{name}")
        return permit.value

    def get_extension(self, code: int) -> None:
        raise Malformed("it uses the copyreg extension registry")

    def _make(self, maker: Any, arguments: Any, keywords: Any = None, *, bare: bool = False) -> None:
        if not isinstance(arguments, tuple):
            raise Malformed(f"a call has a {type(arguments).__name__} for its arguments")
        if isinstance(maker, Opaque):
            self.stack.append(Opaque(maker.name, arguments))
            return
        if id(maker) not in self._permits:
            raise Malformed(f"it calls a {type(maker).__name__}")
        permit, name = self._permits[id(maker)]
        function = permit.create if bare else permit.call
        if function is None:
            raise Refused(name)
        made = _made_or_opaque(name, arguments, lambda: function(*arguments, **(keywords or {})))
        if permit.stateful:
            self._made[id(made)] = (made, permit)
        self.stack.append(made)

    def _instantiate(self, kind: Any, arguments: list[Any]) -> None:
        self._make(kind, tuple(arguments))

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _trusted(self, target: Any) -> bool:
        return id(target) in self._made and self._made[id(target)][1].trusted

    def _build(self) -> None:
        target, state = self.stack[-2:]
        if self._trusted(target):
            super().load_build()  # type: ignore[misc]
            return
        self.stack.pop()
        if isinstance(target, Opaque):
            target.state = state
        elif isinstance(target, Draft):
            self.stack[-1] = _made_or_opaque("numpy", tuple(state), lambda: target.finish(state))
            slot = next((slot for slot in reversed(self.memo) if self.memo[slot] is target), None)
            if slot is not None:
                self.memo[slot] = self.stack[-1]
        elif id(target) in self._made:
            set_attributes(target, state)
        else:
            raise Malformed(f"it tries to set attributes on a {type(target).__name__}")

    def _container(self, *kinds: type) -> Any:
        target = self.stack[-1]
        if not isinstance(target, kinds) and not self._trusted(target):
            raise Malformed(f"it tries to add items to a {type(target).__name__}")
        return target

    def _set_items(self, items: list[Any]) -> None:
        target = self._container(dict, Opaque)
        entries = target.entries if isinstance(target, Opaque) else target
        for key, value in zip(items[::2], items[1::2], strict=True):
            entries[key] = value

    def _append(self, items: list[Any]) -> None:
        target = self._container(list, deque, Opaque)
        (target.items if isinstance(target, Opaque) else target).extend(items)

    def _add_items(self, items: list[Any]) -> None:
        self._container(set).update(items)

    def _tuple(self, items: list[Any]) -> None:
        made = tuple(items)
        depth, size = 1, len(made)
        for item in made:
            if isinstance(item, tuple):
                _, inner_depth, inner_size = self._nested.get(id(item), (item, 1, len(item)))
                depth, size = max(depth, inner_depth + 1), size + inner_size
        if depth > MAX_NESTING or size > MAX_TUPLE_ITEMS:
            raise Unsupported(f"its tuples nest over {MAX_NESTING} deep or hold over {MAX_TUPLE_ITEMS:,} items")
        if depth > 1:
            self._nested[id(made)] = (made, depth, size)
        self.stack.append(made)

    def _bytearray(self) -> None:
        # The stock instruction allocates the declared size before it reads.
        size = int.from_bytes(self.read(8), "little")
        self.stack.append(bytearray(self.read(size)))

    _INSTRUCTIONS: dict[bytes, Callable[[RestrictedUnpickler], None]] = {
        pickle.REDUCE: lambda self: self._make(*self._pop(2)),
        pickle.NEWOBJ: lambda self: self._make(*self._pop(2), bare=True),
        pickle.NEWOBJ_EX: lambda self: self._make(*self._pop(3), bare=True),
        pickle.BUILD: _build,
        pickle.SETITEM: lambda self: self._set_items(self._pop(2)),
        pickle.SETITEMS: lambda self: self._set_items(self.pop_mark()),
        pickle.APPEND: lambda self: self._append(self._pop(1)),
        pickle.APPENDS: lambda self: self._append(self.pop_mark()),
        pickle.ADDITEMS: lambda self: self._add_items(self.pop_mark()),
        pickle.TUPLE: lambda self: self._tuple(self.pop_mark()),
        pickle.TUPLE1: lambda self: self._tuple(self._pop(1)),
        pickle.TUPLE2: lambda self: self._tuple(self._pop(2)),
        pickle.TUPLE3: lambda self: self._tuple(self._pop(3)),
        pickle.BYTEARRAY8: _bytearray,
    }
    dispatch.update({code[0]: instruction for code, instruction in _INSTRUCTIONS.items()})  # type: ignore[misc]


def survey(file: Any, persistent_load: PersistentLoad) -> list[names.Name]:
    """Walk one pickle without making anything that it names, and return those names."""
    named: dict[names.Name, None] = {}

    def resolve(module: str, name: str) -> Permit:
        named[module, name] = None
        return Permit(names.STORAGE_NAMES.get((module, name)) or Opaque(f"{module}.{name}"))

    RestrictedUnpickler(file, resolve, persistent_load, encoding="latin1").load()
    return list(named)


def unpickle_trusted(file: Any, pickle_module: Any, load_persistent: PersistentLoad, **options: Any) -> Any:
    """Run a pickle in full, with our objects in place of torch's."""
    replacements = names.STORAGE_NAMES | names.REBUILDERS | names.LACKING | names.PATHS

    class Unpickler(pickle_module.Unpickler):
        def persistent_load(self, pid: Any) -> Any:
            return load_persistent(pid)

        def find_class(self, module: str, name: str) -> Any:
            if (module, name) in replacements:
                return replacements[module, name]
            if not names.is_within(module, "torch"):
                return super().find_class(module, name)
            found = names.our_object(module, name)
            if found is None:
                raise Unsupported(f"it needs {module}.{name}, which flowcompat lacks")
            return found

    return Unpickler(file, **options).load()
