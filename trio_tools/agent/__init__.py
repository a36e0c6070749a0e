"""An agent loop whose conversation can always go on, and the provider formats beneath it."""

from .conversation import read_conversation
from .formats import Format, Message, Seen, anthropic_messages, openai_chat, openai_responses, repair
from .loop import AgentError, AgentResult, AgentStatus, run_agent
from .model import (
    BrokenReplyError,
    ContextOverflowError,
    ImageRefusedError,
    Model,
    ModelError,
    ModelReply,
    ModelRequest,
    OverloadedError,
    StaleThinkingError,
    Usage,
)
from .models import AnthropicModel, OpenAIChatModel, OpenAIResponsesModel
from .steps import Step
from .subagents import Agent, Subagents

__all__ = [
    "Agent",
    "AgentError",
    "AgentResult",
    "AgentStatus",
    "AnthropicModel",
    "BrokenReplyError",
    "ContextOverflowError",
    "Format",
    "ImageRefusedError",
    "Message",
    "Model",
    "ModelError",
    "ModelReply",
    "ModelRequest",
    "OpenAIChatModel",
    "OpenAIResponsesModel",
    "OverloadedError",
    "Seen",
    "StaleThinkingError",
    "Step",
    "Subagents",
    "Usage",
    "anthropic_messages",
    "openai_chat",
    "openai_responses",
    "read_conversation",
    "repair",
    "run_agent",
]
