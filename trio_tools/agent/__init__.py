"""An agent loop whose conversation can always go on, and the provider formats beneath it."""

from .formats import Format, Message, Seen, anthropic_messages, openai_chat, openai_responses, repair
from .loop import AgentError, AgentResult, AgentStatus, run_agent
from .model import BrokenReplyError, Model, ModelReply, ModelRequest, Usage
from .models import AnthropicModel, OpenAIChatModel, OpenAIResponsesModel
from .subagents import Agent, Subagents

__all__ = [
    "Agent",
    "AgentError",
    "AgentResult",
    "AgentStatus",
    "AnthropicModel",
    "BrokenReplyError",
    "Format",
    "Message",
    "Model",
    "ModelReply",
    "ModelRequest",
    "OpenAIChatModel",
    "OpenAIResponsesModel",
    "Seen",
    "Subagents",
    "Usage",
    "anthropic_messages",
    "openai_chat",
    "openai_responses",
    "repair",
    "run_agent",
]
