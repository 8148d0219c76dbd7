"""How busy the host keeps a GPU, measured without one."""
