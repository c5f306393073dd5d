"""The masked sparse product."""

from .api import masked_spgemm, masked_values
from .plan import plan_of
