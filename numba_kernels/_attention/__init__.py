"""Fused attention."""

from .api import attention, attention_backward, attention_paged, attention_varlen, attention_varlen_backward
from .mask_plan import plan_mask
from .merge import merge_attention
