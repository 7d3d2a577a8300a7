"""Finds the chat-format tokens that a base model has not learnt, so that LoRA can train their rows.

The weights alone cannot show this, since a randomly initialised row looks like any other. A token counts as learnt only
if the model's own files say that it uses the token, and its rows do not look unused.
"""

from collections.abc import Set

import torch
from torch import Tensor

from nemo_aligner.data.encode.encoder import Encoder
from nemo_aligner.data.encode.formats import ChatFormat
from nemo_aligner.models.source import ROWS_AT_A_TIME, ModelSource

# A distance, relative to the mean row norm. In SmolLM2-135M-Instruct, `<|im_end|>` is 0.14 from its nearest row, and an
# unused token below 0.001. DistilGPT2's unused bytes are at 0.05, and common words in both at about 0.5.
_NEAR = 0.1
# A chat model has been trained on its template, yet the role markers of Granite 4.0 are only 0.06 from each other.
_NEAR_IN_CHAT_MODEL = 0.01


def unlearnt_tokens(source: ModelSource, encoder: Encoder, chat_format: ChatFormat) -> set[int]:
    files, formats, own_ends = source.files, encoder.formats, set(source.files.stop_ids())
    used = {id_ for id_ in formats.token_ids(chat_format) if id_ < source.spec.vocab_size}
    # Many base models ship a chat template that they were not trained on. Those do not stop at its end-of-turn token.
    has_template = files.tokenizer().chat_template == formats.exported_template(chat_format)
    is_chat_model = has_template and own_ends.issuperset(chat_format.stop_ids)
    claimed = used if is_chat_model else used & {*own_ends, encoder.tokenizer.bos_token_id}

    read, near = source.reader(), _NEAR_IN_CHAT_MODEL if is_chat_model else _NEAR
    unlearnt = (used - claimed) | _look_unused(read("embed.weight"), claimed, near)
    if "head" in source.spec.tables():  # prompt-only tokens, such as BOS, need no trained row in the head
        unlearnt |= _look_unused(read("head.weight"), claimed & set(chat_format.stop_ids or encoder.stop_ids[:1]), near)
    return unlearnt


def _look_unused(table: Tensor, tokens: Set[int], relative_distance: float) -> set[int]:
    """The tokens whose row is near zero or another row, where weight decay and shared gradients leave unused rows."""
    ids, blocks = sorted(tokens), table.split(ROWS_AT_A_TIME)
    rows = table[ids].float()
    near = relative_distance * torch.cat([block.float().norm(dim=1) for block in blocks]).mean()
    neighbours = torch.cat([torch.cdist(rows, block.float()) <= near for block in blocks], dim=1).sum(1) - 1
    unused = (neighbours > 0) | (rows.norm(dim=1) <= near)
    return {id_ for id_, is_unused in zip(ids, unused.tolist(), strict=True) if is_unused}
