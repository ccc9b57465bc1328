"""Reading an `MoEConfig` from TOML. The keys and tables are the dataclass's fields. A model's JSON serves too."""

import dataclasses
import tomllib
import typing
from pathlib import Path

from ep_moe import files
from ep_moe.activation import ACTIVATIONS, FusedActivation, SwiGLU
from ep_moe.cli.configs.model_config import from_model_config
from ep_moe.config import Borrow, MoEConfig, WaveCount

if typing.TYPE_CHECKING:
    from _typeshed import DataclassInstance

    Table = typing.TypeVar("Table", bound=DataclassInstance)

_VERSION = 4  # docs/cli.md says what each version added.
_PACKAGE = Path(__file__).parents[2]
# A wheel carries the named configs inside the package; a checkout has them beside it.
_NAMED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def named_configs() -> list[str]:
    return sorted(path.stem for path in _NAMED.glob("*.toml"))


def is_layer_config(name_or_path: str) -> bool:
    """As opposed to a model's folder, or its name on a hub."""
    path = Path(name_or_path)
    return not path.is_dir() and (
        path.is_file() or path.suffix.lower() in (".toml", ".json") or "/" not in name_or_path
    )


def load_config(name_or_path: str) -> MoEConfig:
    path = Path(name_or_path)
    path = path / "config.json" if (path / "config.json").is_file() else path
    if path.is_file():
        text = files.read_text(path)
    else:
        name = name_or_path.lower().removesuffix(".toml")
        if name not in named_configs():
            raise FileNotFoundError(f"{name_or_path} is neither a file nor one of {', '.join(named_configs())}")
        path = _NAMED / f"{name}.toml"
        text = path.read_text("utf-8")
    with files.blaming(path):
        if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
            return from_model_config(files.parse_json(text))
        return _build(MoEConfig, files.without_version(tomllib.loads(text), _VERSION), "")


def _build(kind: "type[Table]", values: dict[str, object], prefix: str) -> "Table":
    fields = {field.name: field for field in dataclasses.fields(kind)}
    values = files.known_keys(values, fields, prefix)
    if missing := [
        prefix + name for name, field in fields.items() if field.default is dataclasses.MISSING and name not in values
    ]:
        raise ValueError(f"missing {', '.join(missing)}")
    return kind(**{key: _convert(fields[key].type, value, prefix + key) for key, value in values.items()})


def _activation(values: dict[str, object]) -> FusedActivation:
    """Its `kind` says which other keys the table has."""
    settings = {key: value for key, value in values.items() if key.lower() != "kind"}
    name = next((str(value) for key, value in values.items() if key not in settings), SwiGLU.kind)
    kind: typing.Any = ACTIVATIONS.get(name.lower())
    if kind is None:
        raise ValueError(f"activation.kind must be one of {', '.join(ACTIVATIONS)}, not {name!r}")
    return _build(kind, settings, "activation.")


def _convert(annotation: object, value: object, key: str) -> object:
    first = next(iter(typing.get_args(annotation)), annotation)  # `X | None` gives X, and a Literal one of its strings
    kind = first if isinstance(first, type) else type(first)
    if annotation in (WaveCount, Borrow) and isinstance(value, str):
        return value.lower()
    if dataclasses.is_dataclass(kind) or kind is FusedActivation:
        if not isinstance(value, dict):
            raise ValueError(f"{key} must be a table, [{key}]")
        return _build(kind, value, f"{key}.") if dataclasses.is_dataclass(kind) else _activation(value)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise ValueError(f"{key} must be of type {kind.__name__}, not {value!r}")
    return value.lower() if isinstance(value, str) else value
