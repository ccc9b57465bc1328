"""Telling the libraries' own losses and collators, whose behaviour we know, from a user's."""


def is_stock(code: object) -> bool:
    """Whether transformers or TRL defines this function, or this object's class."""
    return getattr(code, "__module__", "").partition(".")[0] in ("transformers", "trl")
