"""Tells a setting that was left alone from one that was given the same value."""


class Default(int):
    """A number that the operator did not choose, so an engine may prefer its own."""
