"""The keys of `chat`."""

from nemo_aligner.commands.language_model import LanguageModelSettings, RunsLanguageModel
from nemo_aligner.config.settings import Settings
from nemo_aligner.rollout.settings import EpisodeSettings


class ConversationSettings(Settings):
    system: str | None = None
    """`--system`: the system message. Unset: none, or the chat template's own."""
    base_model: str | None = None
    """`--base`: a second model that answers each message. `auto` is the one that `--model` was trained from."""


class ChatModelSettings(LanguageModelSettings):
    seed: int = 1234
    """Random seed for sampling. With a message's number, it gives the random numbers that both models use."""
    inference: EpisodeSettings = EpisodeSettings()


class ChatSettings(RunsLanguageModel):
    chat: ConversationSettings = ConversationSettings()
    model: ChatModelSettings = ChatModelSettings()
