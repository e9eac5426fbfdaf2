"""The fork server imports this last. Its garbage collector then skips torch's objects, which makes it quick to end."""

import gc

gc.freeze()
