"""The model of each kind."""

from .attention.model import Attention
from .model import Model
from .transformer.model import MODELS as TRANSFORMERS

MODELS: dict[str, Model] = {model.kind: model for model in (Attention(), *TRANSFORMERS)}
