"""`neonish.check`, its report, and the file that reproduces a wrong kernel."""

from neonish.checking.environment import Environment
from neonish.checking.fault import Fault
from neonish.consistency.lockstep import check
from neonish.consistency.report import Report

__all__ = ["Environment", "Fault", "Report", "check"]
