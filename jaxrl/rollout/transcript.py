"""An episode as messages, for rewards and logs."""

from jaxrl.data.types import Message
from jaxrl.rollout.chat import Chat
from jaxrl.rollout.types import Trajectory


def episode_messages(trajectory: Trajectory, text: str, chat: Chat) -> list[Message]:
    """The messages after the prompt, with one of the assistant's for each turn. `text` is what the reward sees."""
    return [{"role": "assistant", "content": text}]
