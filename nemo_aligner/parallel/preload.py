"""The slow imports, which the fork server makes once on behalf of all local ranks."""

import torch._dynamo
import torch.distributed.checkpoint
import torch.utils.tensorboard  # noqa: F401
from transformers import AutoConfig, AutoTokenizer, GenerationConfig  # noqa: F401
