"""What a stage becomes on a GPU: its launches, their memory and their time."""
