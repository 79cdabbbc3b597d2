"""`plait.Model`. The model itself is in C++; this package reads its files and handles text."""

from plait._runtime.generation import Completion, Token
from plait._runtime.model import Model

__all__ = ["Completion", "Model", "Token"]
