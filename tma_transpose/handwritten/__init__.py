"""The one kernel that nvFuser cannot express: a plain copy between rows at any alignment."""
