"""The masked sparse product."""

from .api import masked_spgemm
from .launch import masked_values
from .plan import plan_of
