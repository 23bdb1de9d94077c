"""Type aliases for backend tensors and their shapes."""

from collections.abc import Sequence
from typing import Any

type Tensor = Any
type Shape = Sequence[Any]
