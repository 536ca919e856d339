"""Gives each unit one name, however it is spelled. Nothing is converted."""

import re
from collections import Counter
from typing import NamedTuple

_PREFIXES = {"": "", "k": "kilo", "c": "centi", "d": "deci", "m": "milli", "μ": "micro", "n": "nano", "M": "mega"}
_PREFIXES |= {"G": "giga"}
_METRIC = {
    "m": "meter metre",
    "g": "gram gramme",
    "s": "second sec",
    "L": "liter litre",
    "N": "newton",
    "J": "joule",
    "W": "watt",
    "V": "volt",
    "A": "ampere amp",
    "Hz": "hertz",
    "Pa": "pascal",
    "eV": "electronvolt",
    "mol": "mole",
    "cal": "calorie",
    "Ω": "ohm",
}
_OTHERS = {
    "in": "inch inches",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "lb": "pound",
    "oz": "ounce",
    "gal": "gallon",
    "min": "minute",
    "h": "hour hr",
    "yr": "year",
    "deg": "degree",
    "rad": "radian",
    "K": "kelvin",
    "C": "celsius",
    "F": "fahrenheit",
    "M": "molar",
    "T": "tesla",
    "H": "henry",
    "USD": "dollar",
    "EUR": "euro",
    **{name: name for name in ("day", "week", "month", "cent", "ton", "acre", "hectare", "percent")},
}
_SYMBOLS = {prefix + symbol: prefix + symbol for prefix in _PREFIXES for symbol in _METRIC}
_SYMBOLS |= {symbol: symbol for symbol in _OTHERS} | {"l": "L", "ml": "mL", "Kg": "kg", "KM": "km", "CM": "cm"}
_NAMES = {
    long + name: short + symbol
    for short, long in _PREFIXES.items()
    for symbol, names in _METRIC.items()
    for name in names.split()
}
_NAMES |= {name: symbol for symbol, names in _OTHERS.items() for name in names.split()}
_NAMES |= {name: name for name in ("lb", "yd", "min", "kg", "km", "cm", "yr")}  # which may take an s
_SHORT_FORMS = {"mph": "mi / h", "kph": "km / h", "kmph": "km / h", "cc": "cm ^3", "pct": "percent"}
_POWER_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWER_AFTER = {"squared": 2, "cubed": 3}
_WORD = re.compile(r"\^-?\d|/|[^\W\d_]+")


class Unit(NamedTuple):
    """What follows a number."""

    measures: frozenset[tuple[str, int]] = frozenset()  # known units, with their powers
    nouns: frozenset[str] = frozenset()  # the other words

    @property
    def is_percent(self) -> bool:
        return ("percent", 1) in self.measures

    @property
    def _is_rate(self) -> bool:
        return any(power < 0 for _, power in self.measures)

    def agrees_with(self, other: "Unit") -> bool:
        """A unit may be left out, but not changed."""
        if self == Unit() or other == Unit():
            return True
        if self.measures & other.measures & _AMOUNTS and not (self._is_rate and other._is_rate):
            return True  # $18, and $18 per hour
        if self.measures or other.measures:
            return self.measures == other.measures or {self.measures, other.measures} in _TEMPERATURES
        return bool(self.nouns & other.nouns)


_AMOUNTS = {(symbol, 1) for symbol in ("USD", "EUR", "cent", "percent")}
_TEMPERATURES = [{frozenset({("deg", 1)}), frozenset({(scale, 1)})} for scale in "CF"]


def is_unit(word: str) -> bool:
    return bool(_symbol(word)) or word in _SHORT_FORMS or word in _POWER_BEFORE


def read_unit(text: str) -> Unit:
    """Reads such text as `km/h`, `square feet`, `m s^-2` or `red apples`."""
    words = [each for word in _WORD.findall(text) for each in _SHORT_FORMS.get(word, word).split()]
    powers: Counter[str] = Counter()
    nouns = set()
    sign = 1
    power = 1
    last = ""
    for index, word in enumerate(words):
        is_preposition = word == "in" and index + 1 < len(words) and words[index + 1] in ("total", "all", "the", "a")
        if word in ("/", "per"):
            sign = -1
        elif word in _POWER_BEFORE:
            power = _POWER_BEFORE[word]
        elif word in _POWER_AFTER or word.startswith("^"):
            powers[last] *= _POWER_AFTER.get(word) or int(word[1:])
        elif (symbol := _symbol(word)) and not is_preposition:
            powers[symbol] = powers[symbol] or sign * power  # `$5 dollars` names one unit twice.
            power = 1
            last = symbol
        elif word.lower() not in ("unit", "units"):
            nouns.add(word.lower().removesuffix("s").removesuffix("e"))
    if powers["C"] or powers["F"]:
        powers["deg"] = 0
    return Unit(frozenset((symbol, power) for symbol, power in powers.items() if power), frozenset(nouns))


def _symbol(word: str) -> str | None:
    return _SYMBOLS.get(word) or _NAMES.get(word.lower()) or _NAMES.get(word.lower().removesuffix("s"))
