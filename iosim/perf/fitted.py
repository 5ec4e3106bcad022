"""The fitted numbers that all kernels and cards share. data/model.toml explains each."""

from types import SimpleNamespace

from iosim.formats.files import shipped_toml

_TABLES = shipped_toml("model.toml")
L2, SHARPNESS, WAVES = (SimpleNamespace(**_TABLES[name]) for name in ("l2", "sharpness", "waves"))
LOADS = SimpleNamespace(**_TABLES["loads"])
KEYS = SimpleNamespace(**_TABLES["keys"])
LONE = SimpleNamespace(**_TABLES["lone"])
COMPILED = SimpleNamespace(**_TABLES["compiled"])
CROWDED: dict[str, float] = _TABLES["crowded"]
SCORES: dict[str, float] = _TABLES["scores"]
UNHIDDEN: dict[str, list[float]] = _TABLES["unhidden"]
RANGES = {name: (low, high) for name, (low, high) in _TABLES["ranges"].items()}
POWER = SimpleNamespace(**_TABLES["power"])
ENGINE = SimpleNamespace(**_TABLES["engine"])
