"""Sources and targets: one file a format, behind the protocols in `protocol`."""
