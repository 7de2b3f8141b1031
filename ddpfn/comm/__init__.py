"""One group interface, and its transports: alone, torch.distributed, shared memory, threads."""
