"""The option flag and `schedule`: reading a fusion, and rendering through nvFuser. Nothing else imports it."""
