"""Running jobs on Ray. Only `executor` and `session` may be imported before Ray is started."""
