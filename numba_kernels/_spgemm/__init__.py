"""The masked sparse product."""

from .api import masked_spgemm
from .config import config_of
from .launch import masked_values
