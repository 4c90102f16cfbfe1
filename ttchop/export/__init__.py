"""From a module call, or a file of IR, to programs. All but `toolchain` and `messages` runs in workers."""
