"""Checkpoints and saved models: nested dataclasses of tensors in one safetensors file, with no pickle.

The file's metadata holds `format_version` and `tree`, a JSON skeleton that names each tensor.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, cast, dataclass_transform

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from zoapmc.errors import JobError, RunError
from zoapmc.formats.atomic import replace_atomically
from zoapmc.result import Check

FORMAT_VERSION = 2
_CLASSES: dict[str, type] = {}
_MIGRATIONS: dict[str, Callable[..., Any]] = {}
"""For a class name of format 1, the function that builds its replacement from its fields."""
T = TypeVar("T")
Migration = TypeVar("Migration", bound=Callable[..., Any])


@dataclass_transform(frozen_default=True)
def stored(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that can be saved. Its name and its fields' names are part of the format.

    Fields hold tensors, arrays, JSON values, tuples, lists, dicts and other stored classes. A field that
    is added later needs a default.
    """
    return dataclass(frozen=True, eq=False)(storable(cls))


def storable(cls: type[T]) -> type[T]:
    """Let a dataclass that is defined without torch be saved too."""
    known = _CLASSES.setdefault(cls.__name__, cls)
    if known.__module__ != cls.__module__:
        raise TypeError(f"{known.__module__} already stores a class named {cls.__name__}")
    _CLASSES[cls.__name__] = cls
    return cls


def migrates(*class_names: str) -> Callable[[Migration], Migration]:
    """Register a function that takes the fields of these format 1 classes as keyword arguments."""

    def register(function: Migration) -> Migration:
        _MIGRATIONS.update(dict.fromkeys(class_names, function))
        return function

    return register


def renamed_from(class_name: str, **field_names: str) -> Callable[[type[T]], type[T]]:
    """Declare a stored class's name in format 1. `field_names` maps each renamed field from old to new."""

    def register(cls: type[T]) -> type[T]:
        _MIGRATIONS[class_name] = lambda **old: cls(**{field_names.get(key, key): old[key] for key in old})
        return cls

    return register


renamed_from("Check", figure="value", limit="threshold")(storable(Check))


def transient_field() -> Any:
    """Declare a field that is not saved. It is None after loading, until `restore_transients` sets it."""
    return field(default=None, metadata={"is_transient": True})


def restore_transients(value: object, **objects: object) -> None:
    """Set each unset transient field nested in `value` to the entry of `objects` with the field's name."""
    children: list[object] = []
    if is_dataclass(value):
        for entry in fields(value):
            if not entry.metadata.get("is_transient"):
                children.append(getattr(value, entry.name))
            elif getattr(value, entry.name) is None:
                object.__setattr__(value, entry.name, objects[entry.name])
    elif isinstance(value, tuple | list | dict):
        children += value.values() if isinstance(value, dict) else value
    for child in children:
        restore_transients(child, **objects)


def save_state(value: object, path: Path) -> None:
    arrays: dict[str, np.ndarray] = {}

    def pack(item: Any) -> Any:
        if isinstance(item, torch.Tensor) and item.is_complex():  # safetensors has no complex128
            return {"complex": [pack(item.real), pack(item.resolve_conj().imag)]}
        if isinstance(item, torch.Tensor | np.ndarray):
            is_tensor = isinstance(item, torch.Tensor)
            name = str(len(arrays))
            arrays[name] = np.require(item.detach().cpu().numpy() if is_tensor else item, requirements="C")  # type: ignore[union-attr]
            return {"tensor" if is_tensor else "array": name}
        if _CLASSES.get(type(item).__name__) is type(item):
            names = [entry.name for entry in fields(cast(Any, item)) if "is_transient" not in entry.metadata]
            content = {name: pack(getattr(item, name)) for name in names}
            return {"class": type(item).__name__, "fields": content}
        if isinstance(item, dict):
            return {"dict": [[key, pack(entry)] for key, entry in item.items()]}
        if isinstance(item, tuple | list):
            entries = [pack(entry) for entry in item]
            return {"tuple": entries} if isinstance(item, tuple) else entries
        return item

    metadata = {"format_version": str(FORMAT_VERSION), "tree": json.dumps(pack(value))}
    try:
        with replace_atomically(path) as temporary:
            save_file(arrays, temporary, metadata)
    except SafetensorError as error:
        raise RunError(f"Cannot write {path}: {error}") from None


def is_state_file(path: Path) -> bool:
    with suppress(SafetensorError, OSError), safe_open(path, "numpy") as file:
        return {"format_version", "tree"} <= set(file.metadata() or ())
    return False


def load_state(path: Path, device: torch.device) -> Any:
    def unpack(item: Any) -> Any:
        match item:
            case {"tensor": name}:
                return torch.from_numpy(file.get_tensor(name)).to(device)
            case {"complex": pair}:
                return torch.complex(*unpack(pair))
            case {"array": name}:
                return file.get_tensor(name)
            case {"class": name, "fields": content}:
                if name not in builders:
                    raise JobError(f"{path} was written by another kind of sampler")
                return builders[name](**{key: unpack(entry) for key, entry in content.items()})
            case {"dict": pairs}:
                return {key: unpack(entry) for key, entry in pairs}
            case {"tuple": entries}:
                return tuple(map(unpack, entries))
            case list():
                return list(map(unpack, item))
        return item

    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if int(metadata["format_version"]) > FORMAT_VERSION:
                raise JobError(f"{path} was written by a newer zoapmc; upgrade to open it")
            builders = _CLASSES | _MIGRATIONS if metadata["format_version"] == "1" else _CLASSES
            return unpack(json.loads(metadata["tree"]))
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise JobError(f"{path} is not a readable zoapmc checkpoint or model: {error}") from None
