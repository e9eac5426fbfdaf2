"""Where a subject runs: on a GPU, in the interpreter or in the emulator."""
