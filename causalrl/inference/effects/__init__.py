"""The posterior of the group's effects: calibration, model averaging and the test of no effect."""
