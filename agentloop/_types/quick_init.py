"""Makes the frozen dataclasses that every step builds quicker to build."""

from dataclasses import MISSING, fields
from typing import Any, TypeVar

T = TypeVar("T", bound=type[Any])


def quick_init(cls: T) -> T:
    """Give a frozen dataclass with slots an `__init__` that writes straight to the slots.

    The one that `dataclass` writes calls `object.__setattr__` for each field, which takes twice
    as long. The signature stays the same.
    """
    original, names = cls.__init__, dict[str, Any]()
    positional, keywords, body = list[str](), list[str](), list[str]()
    for field in fields(cls):
        name = value = field.name
        names[f"set_{name}"] = getattr(cls, name).__set__
        if field.default_factory is not MISSING:
            names[f"new_{name}"] = field.default_factory
            names["omitted"] = original.__kwdefaults__[name]
            value = f"new_{name}() if {name} is omitted else {name}"
        (keywords if field.kw_only else positional).append(name)
        body.append(f"set_{name}(self, {value})")
    if hasattr(cls, "_memo"):  # finding the slot empty would cost an exception
        names["set_memo"] = cls._memo.__set__
        body.append("set_memo(self, {})")
    if hasattr(cls, "__post_init__"):
        body.append("self.__post_init__()")
    parameters = ["self", *positional, *(["*", *keywords] if keywords else [])]
    exec(f"def __init__({', '.join(parameters)}): {'; '.join(body)}", names)
    for attribute in "defaults", "kwdefaults", "annotations", "qualname", "module":
        setattr(names["__init__"], f"__{attribute}__", getattr(original, f"__{attribute}__"))
    cls.__init__ = names.pop("__init__")
    return cls
