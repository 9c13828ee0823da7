"""The CASA task. Nothing else imports it."""
