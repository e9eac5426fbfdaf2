"""Which cases a known failure is about: conditions on their fields."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Value = bool | int | str
Fields = dict[str, Value]


@dataclass(frozen=True)
class Condition:
    """On one field. All of its parts must hold."""

    among: tuple[Value, ...] | None = None
    besides: tuple[Value, ...] = ()
    least: int | None = None
    most: int | None = None

    def holds(self, value: Value | None) -> bool:
        if value is None or value in self.besides or (self.among is not None and value not in self.among):
            return False
        if self.least is None and self.most is None:
            return True
        low, high = self.least, self.most
        return type(value) is int and (low is None or low <= value) and (high is None or value <= high)

    def __and__(self, other: "Condition") -> "Condition":
        if self.among is not None or other.among is not None:
            listed = self.among or other.among or ()
            return Condition(tuple(value for value in listed if self.holds(value) and other.holds(value)))
        return Condition(
            besides=tuple(dict.fromkeys(self.besides + other.besides)),
            least=max((limit for limit in (self.least, other.least) if limit is not None), default=None),
            most=min((limit for limit in (self.most, other.most) if limit is not None), default=None),
        )


When = Mapping[str, Condition]


def fits(when: When, fields: Fields) -> bool:
    return all(condition.holds(fields.get(name)) for name, condition in when.items())


def fields_of(description: Any) -> Fields:
    """A case's fields but its seed, as values that TOML has. A tuple of sizes also gives its largest and its last."""
    fields: Fields = {}
    for name in (field.name for field in dataclasses.fields(description) if field.name != "seed"):
        value = getattr(description, name)
        if dataclasses.is_dataclass(value):
            fields |= {f"{name}.{inner}": item for inner, item in fields_of(value).items()}
            continue
        fields[name] = value if isinstance(value, bool | int | str) else repr(value)
        if isinstance(value, tuple) and value and all(type(item) is int for item in value):
            fields |= {f"{name}.largest": max(value), f"{name}.last": value[-1]}
    return fields
