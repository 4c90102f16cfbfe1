"""Copies a record field by field, each by its rule in fields.py, so that the copy may leave the machine.

What a rule lets out depends on what has been vetted (records/vetted.py) for the record that holds the field.
A copy of a copy is the same copy.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec import NODEFAULT, Struct
from msgspec.structs import fields, replace

from ttchop.privacy import constants
from ttchop.privacy.fields import RULES
from ttchop.privacy.paths import name_only, without_local_paths
from ttchop.privacy.withheld import (
    error_mark,
    mark,
    reads_numbers,
    without_literals,
    without_quoted_values,
    without_text,
)
from ttchop.records.cause import normalize_message
from ttchop.records.export import Export, ExportError
from ttchop.records.options import flag_of
from ttchop.records.run import Analysis, Finding, ModelRun, ModuleGraph, UniqueModule
from ttchop.records.verdict import AtenCall, Test, Verdict
from ttchop.records.vetted import Vetted, in_both
from ttchop.records.workaround import Workaround
from ttchop_cache.digests import Digest, Key, digest

T = TypeVar("T")
R = TypeVar("R", bound=Struct)
BlobReader = Callable[[Digest], bytes | None]


@dataclass(frozen=True)
class Redactor:
    """Makes copies of records, and of the blobs that they name.

    With `share_values` it only cuts paths. Afterwards, `refused` names the fields that it could not let out.
    """

    read: BlobReader
    share_values: bool = False
    made: dict[Digest, bytes] = field(default_factory=dict)
    refused: set[str] = field(default_factory=set)
    # What holds for the record at hand.
    vetted: Vetted = ()
    _plain_program: bool = False  # the program that it is about has no number to withhold
    _from_model: bool = False  # its message is that of an export, and not of the toolchain
    _tests: dict[Key, Test] = field(default_factory=dict)
    # Each blob's copy, by the change that made it.
    _copies: dict[tuple[Digest, object], Digest] = field(default_factory=dict)

    def blob(self, name: Digest) -> bytes | None:
        """Returns a blob that a copy names."""
        return self.made[name] if name in self.made else self.read(name)

    def copy(self, record: R) -> R:
        """Returns a record as it may leave."""
        within, rules, copied = self._within(record), RULES.get(type(record), {}), {}
        for name in record.__struct_fields__:
            value = getattr(record, name)
            if name not in rules:
                copied[name] = self._unlisted(record, name)
            elif value:
                copied[name] = getattr(within, rules[name])(value)
        if isinstance(record, Finding) and not (
            within._may_show_program and copied.get("aten") == record.aten
        ):
            copied["stand_ins"] = True
        return replace(record, **copied)

    def _unlisted(self, record: Struct, name: str) -> object:
        """Returns the default of a field that has no rule. To have held anything else is refused."""
        (declared,) = (one for one in fields(record) if one.name == name)
        default = declared.default if declared.default_factory is NODEFAULT else declared.default_factory()
        if getattr(record, name) != default:
            self.refused.add(f"{type(record).__name__}.{name}")
        return None if default is NODEFAULT else default

    def _within(self, record: Struct) -> "Redactor":
        """Returns the redactor for a record's own fields."""
        changes: dict[str, Any]
        match record:
            case ModelRun():  # its error may be anything that a load raised
                changes = {"vetted": (), "_from_model": bool(record.exit_code)}
            case Analysis():
                changes = {"vetted": record.vetted, "_tests": record.with_hidden().tests}
            case UniqueModule() | ExportError():
                changes = {"_from_model": True}
            case ModuleGraph() | Workaround():  # their comparisons are of the model's own values
                changes = {"_from_model": False, "_plain_program": True}
            case Export():
                changes = {"vetted": in_both(record.vetted, record.model_vetted)}
            case Finding():
                changes = self._about([self._tests[key] for key in record.tests if key in self._tests])
                changes["_plain_program"] &= self._plain(self._tests.get(record.shrunk or Key("")))
                changes["_from_model"] = not record.tests and (record.info.stops_export or record.info.hangs)
            case Test():
                changes = self._about([record])
            case Verdict() if not record.saw_own_values:
                changes = {"vetted": (*self.vetted, "inputs")}
            case _:
                return self
        return dataclasses.replace(self, **changes)

    def _about(self, tests: list[Test]) -> dict[str, Any]:
        """Returns what holds for a record that tells of these tests."""
        seeded = not any(test.verdict.saw_own_values for test in tests)
        return {
            "vetted": (*self.vetted, "inputs") if seeded else self.vetted,
            "_plain_program": all(map(self._plain, tests)),
            "_from_model": False,
        }

    def _plain(self, test: Test | None) -> bool:
        if test is None or self._may_show("numbers"):
            return True
        text = test.program.text
        return self.read(text) is not None and self.program(text) == text

    def _may_show(self, subject: str) -> bool:
        return self.share_values or subject in self.vetted

    @property
    def _may_show_program(self) -> bool:
        return self._plain_program or self._may_show("numbers")

    @property
    def _may_show_diagnostic(self) -> bool:
        """That of an export which died has the model's prints, but its numbers are never vetted."""
        if self._from_model:
            return self._may_show("errors") and self._may_show("numbers")
        return self._may_show_program

    def _changed_blob(self, name: Digest, change: Callable[[str], str]) -> Digest:
        """Returns the name of a text blob with a change made. One that is lost keeps its name."""
        if (name, change) not in self._copies:
            data = self.blob(name)
            changed = data and change(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            self._copies[name, change] = name
            if changed is not None and changed != data:
                self.made[digest(changed)] = changed
                self._copies[name, change] = digest(changed)
        return self._copies[name, change]

    def _each(self, value: Any, change: Callable[[Any], Any], keys: bool = False) -> Any:
        """Returns a value with a change made to each text and number, and with a copy of each record."""
        if isinstance(value, Struct):
            return self.copy(value)
        if isinstance(value, dict):
            return {change(key) if keys else key: self._each(item, change) for key, item in value.items()}
        if isinstance(value, tuple | list | set):
            return type(value)(self._each(item, change) for item in value)
        return change(value)

    def _each_text(self, value: Any, change: Callable[[str], str], keys: bool = False) -> Any:
        return self._each(value, lambda one: change(one) if isinstance(one, str) else one, keys)

    # The rules

    def kept(self, value: Any) -> Any:
        """Names, shapes, figures and digests leave as they are."""
        return self._each(value, lambda one: one)

    def dropped(self, value: bool) -> bool:
        """A choice that holds on this machine alone."""
        return False

    def private(self, value: T) -> T | None:
        """What the model printed stays here."""
        return value if self.share_values else None

    def marked(self, text: str) -> str:
        """Others learn only whether two are equal."""
        return text if self.share_values else mark(text)

    def arguments(self, pairs: dict[str, str]) -> dict[str, str]:
        """The names of --arg leave, and a mark for each value."""
        return {
            name: self.marked(name_only(text) if self.share_values else text) for name, text in pairs.items()
        }

    def command(self, words: tuple[str, ...]) -> tuple[str, ...]:
        """A command leaves without folders and without the values of --arg."""

        def shown(before: str, word: str) -> str:
            name, _, value = word.partition("=")
            return (
                f"{name}={self.arguments({name: value})[name]}"
                if before == flag_of("args")
                else name_only(word)
            )

        return tuple(map(shown, ("", *words), words))

    def path(self, value: Any) -> Any:
        """A path leaves without any folder outside the model's."""
        return self._each_text(value, name_only, keys=True)

    def anchored(self, value: Any) -> Any:
        """A path that has to be exact cannot be cut. An absolute one is refused (deps/anchors.py)."""

        def checked(path: str) -> str:
            if path.startswith("/"):
                self.refused.add("a path")
            return path

        return self._each_text(value, checked, keys=True)

    def words(self, value: Any) -> Any:
        """Text that ttchop wrote, and that quotes no data, leaves without folders."""
        return self._each_text(value, without_local_paths)

    def remark(self, text: str) -> str:
        """Text that ttchop wrote leaves up to the colon after which it quotes something."""
        return without_local_paths(text if self.share_values else text.partition(": ")[0])

    def code(self, value: Any) -> Any:
        """Source code leaves without its strings and long numbers."""
        return (
            self.words(value) if self.share_values else self.words(self._each_text(value, without_literals))
        )

    def attributes(self, value: dict[str, object]) -> Any:
        """A module's attributes leave, but for the user's text and for floats that are not vetted."""

        def shown(one: object) -> object:
            if isinstance(one, str) and not constants.is_torch_word(one):
                return self.marked(one)
            if isinstance(one, float) and not self._may_show("numbers") and not constants.is_common(one):
                return mark(repr(one))
            return one

        return self._each(value, shown)

    def call(self, call: AtenCall) -> AtenCall:
        """A call leaves without the user's text, and with stand-ins for numbers that are not vetted."""
        return self.copy(
            call if self.share_values else constants.call_for_others(call, self._may_show("numbers"))
        )

    def listing(self, name: Digest) -> Digest | None:
        """The ATen calls leave without the user's text, and only if their numbers are vetted."""
        if self.share_values:
            return name
        # A read within one of torch's functions shows in an export, but this call may have had none.
        if not self._may_show("numbers") or reads_numbers((self.read(name) or b"").decode(errors="replace")):
            return None
        return self._changed_blob(name, without_text)

    def program(self, name: Digest) -> Digest:
        """A program leaves with stand-ins for numbers that are not vetted."""
        name = self._changed_blob(name, without_local_paths)
        return name if self._may_show("numbers") else self._changed_blob(name, constants.with_stand_ins)

    def op_attributes(self, text: str) -> str:
        """As in its program."""
        return without_local_paths(text if self._may_show("numbers") else constants.with_stand_ins(text))

    def lowered(self, name: Digest) -> Digest | None:
        """What the compiler made of a program leaves only if the program may as it is."""
        return self._changed_blob(name, without_local_paths) if self._may_show_program else None

    def log(self, name: Digest) -> Digest | None:
        """What the toolchain printed leaves only if it saw neither such numbers nor the model's values."""
        return self.lowered(name) if self._may_show("inputs") else None

    def values(self, name: Digest) -> Digest | None:
        """A test's inputs and results leave only if they are seeded, and its program may leave as it is."""
        return name if self._may_show("inputs") and self._may_show_program else None

    def message(self, text: str) -> str:
        """The toolchain's words leave without folders or values, and an export's only if they are vetted."""
        if self._from_model and not self._may_show("errors"):
            return error_mark(text)
        # Cut like this, it counts as the same cause.
        text = without_local_paths(text, keep_places=False)
        if not (self._may_show("numbers") if self._from_model else self._may_show_program):
            return normalize_message(text)
        return text if self._may_show("inputs") else without_quoted_values(text)

    def trace(self, text: str) -> str:
        """A whole diagnostic leaves only if its message leaves with all its words and numbers."""
        return without_local_paths(text) if self._may_show_diagnostic else ""

    def error(self, text: str) -> str:
        """Where the whole diagnostic of a load or an export cannot leave, the error's type does."""
        withheld = self._from_model and not self._may_show_diagnostic
        return error_mark(text) if withheld else without_local_paths(text)
