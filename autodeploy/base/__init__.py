"""What every folder needs of its host: errors, argument checks, the log, the device, memory, threads and files."""
