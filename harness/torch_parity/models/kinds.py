"""The model of each kind."""

from .attention.model import Attention
from .model import Kind
from .transformer.model import MODELS as TRANSFORMERS

MODELS: dict[str, Kind] = {model.kind: model for model in (Attention(), *TRANSFORMERS)}
