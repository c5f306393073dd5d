from tools import plant_faults
from tools.faults import FAULTS


def test_every_fault_can_still_be_planted():
    for fault in FAULTS:
        assert fault.wrong in plant_faults.planted(fault)
