"""Models on the providers' async SDK clients. The caller makes the client, so no SDK is imported here."""

from .anthropic_model import AnthropicModel
from .openai_models import OpenAIChatModel, OpenAIResponsesModel

__all__ = ["AnthropicModel", "OpenAIChatModel", "OpenAIResponsesModel"]
