"""How a model learns which tools a program can call: Python names, typed stubs and search."""

from .catalog import Catalog
from .description import describe
from .stubs import parameter_names

__all__ = ["Catalog", "describe", "parameter_names"]
