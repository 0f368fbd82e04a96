"""Attributes that torch's samplers read at each iteration. Assigning one here has its effect, or is refused."""

import inspect
from collections.abc import Callable
from typing import Any

from ..basics import callers
from .iteration import Iterated


def new_one_with(instance: Any, *arguments: str) -> str:
    """Advice that names those of the arguments which the instance's class has."""
    ours = next(kind for kind in type(instance).__mro__ if kind.__module__.startswith("gpusample."))
    names = [f"{name}=" for name in arguments if name in inspect.signature(ours).parameters]
    return f"Make a new one with {' or '.join(names)}" if names else "No argument of this class changes that"


class Setting:
    """An attribute that `write` puts into effect. Before `__init__` has built the object, it is only stored."""

    arguments: tuple[str, ...] = ()  # of the constructor, which are the way to change it

    def __init__(self, read: Callable[[Any], Any] | None, write: Callable[[Any, Any], object], doc: str) -> None:
        self._read, self._write, self.__doc__ = read, write, doc

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if self._read and is_built(instance):
            return self._read(instance)
        if self.name not in instance.__dict__:
            raise AttributeError(f"this gpusample {type(instance).__name__} has no {self.name}. {self._way(instance)}")
        return instance.__dict__[self.name]

    def _way(self, instance: Any) -> str:
        return new_one_with(instance, *self.arguments) if self.arguments else self.__doc__ or ""

    def __set__(self, instance: Any, value: Any) -> None:
        if is_built(instance):
            self._write(instance, value)
        else:
            instance.__dict__[self.name] = value


class Stored:
    """A `Setting` that is read straight from the instance's `__dict__`, since a loop reads it at every batch."""

    def __init__(self, write: Callable[[Any, Any], object], doc: str) -> None:
        self._write, self.__doc__ = write, doc

    def __set__(self, instance: Any, value: Any) -> None:
        self._write(instance, value)


class Fixed(Setting):
    """An attribute that cannot change. `advice` names the way. Without `read`, the instance's `__dict__` holds it."""

    def __init__(self, advice: str, read: Callable[[Any], Any] | None = None) -> None:
        super().__init__(read, self._refuse, advice)

    def _refuse(self, instance: Any, value: Any) -> None:
        old, kind = getattr(instance, self.name, None), type(instance)
        if old is value or (isinstance(value, int) and isinstance(old, int) and old == value):
            return
        message = f"assigning {self.name} would not change this gpusample {kind.__name__}. {self._way(instance)}"
        if (ours := kind.__module__.startswith("gpusample.")) or self._read:
            raise AttributeError(message if ours else f"{message}. If the attribute is your own, rename it")
        if not issubclass(kind, Iterated) or kind.__iter__ is Iterated.__iter__:  # else its own __iter__ may read it
            callers.warn(message)
        instance.__dict__[self.name] = value  # a subclass may have its own use for the name


def is_built(instance: Any) -> bool:
    return "_schedule" in instance.__dict__ or "_source" in instance.__dict__


def forwarded(part: str, name: str, doc: str, check: Callable[[str, Any], Any] = lambda _, value: value) -> Setting:
    """An attribute that is one of a part of the instance."""
    return Setting(
        lambda self: getattr(getattr(self, part), name),
        lambda self, value: setattr(getattr(self, part), name, check(name, value)),
        doc,
    )


def argument(*names: str, read: Callable[[Any], Any] | None = None, doc: str = "") -> Any:
    """An attribute that only those arguments of a constructor change."""
    setting = Fixed(doc or "It is fixed at construction.", read)
    setting.arguments = names
    return setting
